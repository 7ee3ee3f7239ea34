"""The words that a line should not end on, by language, and which language a text is in."""

import re
from collections import defaultdict
from dataclasses import dataclass

# Articles | prepositions | conjunctions | other words that lean on the next: possessives, subject
# pronouns and auxiliaries. Postpositions are left out, because a line may well end on one.
_TABLE = {
    "en": """a an the | about above across after against along among amongst around as at before
        behind below beneath beside besides between beyond by despite down during except for from in
        inside into like near of off on onto out outside over per since than through throughout till
        to toward towards under unlike until up upon versus via with within without | although and
        because but how if nor once or so that though unless what when whenever where whereas
        wherever whether which while whilst who whom whose why yet | my your his her its our their
        this these those some any each every no such both either neither very more most not i we he
        she they am is are was were be been has have had do does did will would shall should can
        could may might must i'm we're they're it's there's i've we've don't""",
    "de": """der die das den dem des ein eine einen einem einer eines | ab am an ans auf aus außer
        bei beim bis durch für gegen hinter im in ins mit nach neben ohne seit trotz um unter über
        vom von vor wegen zu zum zur zwischen | aber als bevor da damit dass denn nachdem ob obwohl
        oder sondern sowie und weil wenn wie während wo | mein meine dein deine seine seinen ihre
        ihren unser unsere kein keine diese dieser diesen diesem dieses jede jeder sehr ich wir""",
    "fr": """le la les un une des du au aux | à après avant avec chez contre dans de depuis dès en
        entre par parmi pendant pour sans selon sous sur vers jusqu'à d'un d'une | car comme donc
        dont et lorsque mais ni ou où parce puisque quand que qui quoique si qu'il qu'elle qu'on |
        ce cet cette ces mon ma mes ton ta tes son sa ses notre nos votre vos leur leurs chaque je
        tu il elle on ils elles ne se très est sont a ont c'est""",
    "es": """el la los las un una unos unas lo | a al ante bajo con contra de del desde durante en
        entre hacia hasta para por según sin sobre tras | aunque como cuando donde e mientras ni o
        pero porque pues que si sino u y | mi mis tu tus su sus nuestro nuestra este esta estos
        estas ese esa cada muy más no se me te le les nos es son ha han""",
    "pt": """o a os as um uma uns umas | à às ao aos após até com contra da das de desde do dos
        durante em entre na nas no nos num numa para pela pelas pelo pelos por sem sob sobre | como
        e embora enquanto mas nem onde ou pois porque quando que se | meu minha seu sua seus suas
        nosso nossa este esta esse essa cada muito mais não eu é são foi""",
    "it": """il lo la i gli le un uno una | a ad agli ai al alla alle allo con da dai dal dalla
        degli dei del della delle dello di fra in negli nei nel nella nelle per senza su sui sul
        sulla tra verso | che come dove e ed ma mentre né o oppure perché quando se | mio mia tuo
        tua suo sua nostro nostra questo questa quel ogni molto più non si ci mi è sono ha hanno""",
    "ca": """el la els les un una uns unes | a al als amb contra de del dels des en entre fins pel
        per sense sobre | com i ni o on perquè però quan que si | meu meva seu seva aquest aquesta
        cada molt no es és ha""",
    "ro": """un o unui unei niște | cu către de despre din după fără în între la pe pentru peste
        prin până spre sub | ca care că când dacă dar deoarece iar sau să și | acest această
        fiecare foarte mai nu se este sunt a au""",
    "nl": """de het een | aan achter bij door in met na naar om onder op over per sinds te tegen
        tijdens tot tussen uit van voor zonder | als dan dat die dus en hoewel maar of omdat terwijl
        toen want | mijn jouw onze hun deze elke geen zeer ik we wij hij""",
    "sv": """en ett den det de | av efter från för genom hos i med mellan mot om på till under utan
        vid över | att eftersom eller medan men när och som än | min mitt din sin sitt vår denna
        varje jag vi är har""",
    "da": """en et den det de | af efter for fra gennem hos i med mellem mod om over på til uden
        under ved | at da eller end fordi hvis men mens når og som | min mit din sin vores denne
        hver jeg vi er har""",
    "no": """en ei et den det de | av etter for fra gjennom hos i med mellom mot om over på til
        under uten ved | at da eller enn fordi hvis men mens når og som å | min mitt din sin vår
        denne hver jeg vi er har""",
    "pl": """| bez dla do między na nad o od po pod przed przez przy u w we z za ze | a aby albo ale
        bo czy gdy i jak jeśli która które który lub niż oraz ponieważ że żeby | ten ta te mój nasz
        bardzo nie jest""",
    "cs": """| bez do k ke mezi na nad o od po pod pro před přes při s u v ve z za ze | a aby ale
        ani i jako když která které který nebo než pokud protože že | ten tento tato můj náš
        velmi je""",
    "ru": """| без в во для до за из к ко между на над о об от перед по под при про с со у через |
        а где если и или как когда которая которое которые который либо но потому хотя чем что
        чтобы | мой моя наш наша этот эта эти очень не ни я мы""",
    "uk": """| без в від для до з за зі із між на над перед по при про під у через | а або але бо
        де і й коли ніж та хоча чи що щоб як яка який які якщо | мій наш цей ця ці дуже не я ми""",
    "el": """ο η το οι τα τον την τη ένα ένας μια | από για κατά με μετά προς σε στα στη στην στο
        στον χωρίς | αλλά αν γιατί επειδή ή και να όταν ότι που πως | δεν θα πολύ κάθε είναι""",
    "hu": """a az egy | | aki amely ami de és ha hanem hogy mert mint vagy | nem nagyon minden""",
    "fi": """| ennen ilman | että eli ja joka jos jotka koska kuin kun mutta sekä tai vaikka |
        ei on tämä""",
    "tr": """bir | | ama ancak çünkü eğer fakat ve veya ya | bu şu her çok en""",
    "id": """sebuah seorang para sang | bagi dalam dari dengan di ke kepada oleh pada tanpa tentang
        untuk | agar atau bahwa dan jika karena ketika tapi tetapi yang | akan sangat tidak""",
    "vi": """các những một | bằng cho của đến ở tại trong từ về với | để hoặc khi mà nếu nhưng rằng
        và vì | đã đang sẽ rất""",
    "ar": """| إلى بعد بين حتى عن على عند في قبل مع من منذ | أن أو إذا إن التي الذي ثم لأن لكن و |
        هذا هذه كل لا لم لن قد""",
    "he": """| אל את בין בלי לפני עד על עם של | אבל או אם אשר כאשר כי | כל לא""",
    "fa": """| از با بدون بر برای به تا در | اگر اما که و ولی یا | این هر یک""",
    "hi": """| | अगर और कि क्योंकि जब जो तथा या लेकिन | एक इस उस""",
    "ko": """| | 그러나 그래서 그리고 또는 및 하지만 | 그 이 저 한""",
    "zh": """| 从 從 在 对 對 把 被 向 给 給 | 和 与 與 或 及 但 但是
        而 而且 因为 因為 所以 如果 | 这 這 那 很""",
}
_EDGE_MARKS = re.compile(r"^[^\w]+|[.,;:!?…\"'»”)\]，。]+$")


@dataclass(frozen=True)
class FunctionWords:
    articles: frozenset[str]
    prepositions: frozenset[str]
    conjunctions: frozenset[str]
    leaning: frozenset[str]


_LISTS = {
    language: FunctionWords(*(frozenset(kind.split()) for kind in row.split("|")))
    for language, row in _TABLE.items()
}
_LANGUAGES_OF: dict[str, list[str]] = defaultdict(list)
for _language, _row in _TABLE.items():
    for _word in dict.fromkeys(_row.replace("|", " ").split()):
        _LANGUAGES_OF[_word].append(_language)


def bare(word: str) -> str:
    """Returns a word as the lists spell it."""
    return _EDGE_MARKS.sub("", word.replace("’", "'")).lower()


class WrittenLanguage:
    """Follows the language of a text, since a translation's segments name only the spoken one."""

    def __init__(self) -> None:
        self._spoken = ""
        self._hits = dict.fromkeys(_LISTS, 0.0)

    def function_words(self, text: str, spoken: str) -> FunctionWords:
        """Returns the list that fits this text and, less so, the text before it."""
        memory = 0.7 if spoken == self._spoken else 0.0
        self._spoken = spoken
        hits = self._hits = {language: count * memory for language, count in self._hits.items()}
        for word in set(map(bare, text.split())):
            for language in _LANGUAGES_OF.get(word, ()):
                hits[language] += 1

        def evidence(language: str) -> float:
            # Related languages share many short words, so the spoken one gets a head start.
            return 1.5 * hits[language] + 0.5 if language == spoken else hits[language]

        return _LISTS[max(hits, key=evidence)]
