"""Languages as people type and name them."""

import re

# Whisper's code for each language, then its English names and other codes.
_TABLE = """
    af/afrikaans am/amharic ar/arabic as/assamese az/azerbaijani ba/bashkir be/belarusian
    bg/bulgarian bn/bengali/bangla bo/tibetan br/breton bs/bosnian ca/catalan/valencian cs/czech
    cy/welsh da/danish de/german el/greek en/english es/spanish/castilian et/estonian eu/basque
    fa/persian/farsi fi/finnish fo/faroese fr/french gl/galician gu/gujarati ha/hausa
    haw/hawaiian he/hebrew/iw hi/hindi hr/croatian ht/haitian-creole/haitian hu/hungarian
    hy/armenian id/indonesian is/icelandic it/italian ja/japanese jw/javanese/jv ka/georgian
    kk/kazakh km/khmer kn/kannada ko/korean la/latin lb/luxembourgish/letzeburgesch ln/lingala
    lo/lao lt/lithuanian lv/latvian mg/malagasy mi/maori mk/macedonian ml/malayalam mn/mongolian
    mr/marathi ms/malay mt/maltese my/myanmar/burmese ne/nepali nl/dutch/flemish nn/nynorsk
    no/norwegian/nb oc/occitan pa/punjabi/panjabi pl/polish ps/pashto/pushto pt/portuguese
    ro/romanian/moldovan/moldavian ru/russian sa/sanskrit sd/sindhi si/sinhala/sinhalese
    sk/slovak sl/slovenian sn/shona so/somali sq/albanian sr/serbian su/sundanese sv/swedish
    sw/swahili ta/tamil te/telugu tg/tajik th/thai tk/turkmen tl/tagalog/filipino/fil tr/turkish
    tt/tatar uk/ukrainian ur/urdu uz/uzbek vi/vietnamese yi/yiddish yo/yoruba yue/cantonese
    zh/chinese/mandarin/cmn
"""
_CODES = {name: entry.split("/")[0] for entry in _TABLE.split() for name in entry.split("/")}
_NAMES = {entry.split("/")[0]: entry.split("/")[1].replace("-", " ") for entry in _TABLE.split()}


def language_name(code: str) -> str:
    """Gives "english" for "en", as OpenAI's API does. An unknown code stays as it is."""
    return _NAMES.get(code, code)


def language_code(typed: str) -> str:
    """Gives "en" for "EN", "en-US", "en_GB.UTF-8" or "English". An unknown name is only tidied."""
    parts = re.split(r"[-_. ]+", typed.strip().lower())
    return _CODES.get("-".join(parts)) or _CODES.get(parts[0], parts[0])
