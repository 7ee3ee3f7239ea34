"""Checks a transcription's options against its model's spec, and reads the names of languages."""

import math
import re
from dataclasses import dataclass

from model_runtime.config import SpeechSpec
from slotstream.errors import invalid
from slotstream.gateway.media.excerpt import Excerpt
from slotstream.gateway.models import ServedModel
from slotstream.gateway.text.sampling_params import read_sampling_params
from slotstream_protos.v1 import speech_pb2

# Each language's code, then its English names and other codes, those of ISO 639-3 among them.
_TABLE = """
    af/afrikaans/afr am/amharic/amh ar/arabic/ara as/assamese/asm az/azerbaijani/aze ba/bashkir/bak
    be/belarusian/bel bg/bulgarian/bul bn/bengali/bangla/ben bo/tibetan/bod br/breton/bre
    bs/bosnian/bos ca/catalan/valencian/cat cs/czech/ces cy/welsh/cym da/danish/dan de/german/deu
    el/greek/ell en/english/eng es/spanish/castilian/spa et/estonian/est eu/basque/eus
    fa/persian/farsi/fas fi/finnish/fin fo/faroese/fao fr/french/fra gl/galician/glg gu/gujarati/guj
    ha/hausa/hau haw/hawaiian he/hebrew/iw/heb hi/hindi/hin hr/croatian/hrv
    ht/haitian-creole/haitian/hat hu/hungarian/hun hy/armenian/hye id/indonesian/ind
    is/icelandic/isl it/italian/ita ja/japanese/jpn jw/javanese/jv/jav ka/georgian/kat kk/kazakh/kaz
    km/khmer/khm kn/kannada/kan ko/korean/kor la/latin/lat lb/luxembourgish/letzeburgesch/ltz
    ln/lingala/lin lo/lao lt/lithuanian/lit lv/latvian/lav mg/malagasy/mlg mi/maori/mri
    mk/macedonian/mkd ml/malayalam/mal mn/mongolian/mon mr/marathi/mar ms/malay/msa mt/maltese/mlt
    my/myanmar/burmese/mya ne/nepali/nep nl/dutch/flemish/nld nn/nynorsk/nno no/norwegian/nb/nor/nob
    oc/occitan/oci pa/punjabi/panjabi/pan pl/polish/pol ps/pashto/pushto/pus pt/portuguese/por
    ro/romanian/moldovan/moldavian/ron ru/russian/rus sa/sanskrit/san sd/sindhi/snd
    si/sinhala/sinhalese/sin sk/slovak/slk sl/slovenian/slv sn/shona/sna so/somali/som
    sq/albanian/sqi sr/serbian/srp su/sundanese/sun sv/swedish/swe sw/swahili/swa/swh ta/tamil/tam
    te/telugu/tel tg/tajik/tgk th/thai/tha tk/turkmen/tuk tl/tagalog/filipino/fil/tgl tr/turkish/tur
    tt/tatar/tat uk/ukrainian/ukr ur/urdu/urd uz/uzbek/uzb vi/vietnamese/vie yi/yiddish/yid
    yo/yoruba/yor yue/cantonese zh/chinese/mandarin/cmn/zho
"""
_CODES = {name: entry.split("/")[0] for entry in _TABLE.split() for name in entry.split("/")}
_NAMES = {entry.split("/")[0]: entry.split("/")[1].replace("-", " ") for entry in _TABLE.split()}


@dataclass(frozen=True)
class Thresholds:
    compression_ratio: float
    logprob: float
    no_speech: float
    # The model often takes a lone word for silence. Only a request's own threshold drops it.
    spare_clear_speech: bool


class SpeechOptions:
    """The options that every family takes, checked, and with their defaults."""

    def __init__(self, model: ServedModel, asked: speech_pb2.TranscribeOptions) -> None:
        assert isinstance(model.spec, SpeechSpec)
        self.spec = model.spec
        # None: the text is in the language that is spoken.
        self.target_language = _read_target_language(model.name, model.spec, asked)
        if asked.track < 0:
            raise invalid(f"track counts from 0, and cannot be {asked.track}")
        # A language of None is detected, among the candidates.
        self.language, self.candidates = _read_languages(model.name, model.spec, asked)
        self.params = read_sampling_params(model, asked.decoding)
        self.thresholds = _read_thresholds(asked)
        self.timestamps = asked.timestamps or not asked.HasField("timestamps")
        self.word_timestamps = asked.word_timestamps
        self.vad = asked.vad or not asked.HasField("vad")
        self.condition_on_previous_text = asked.condition_on_previous_text
        self.fallback = asked.fallback or not asked.HasField("fallback")
        self.split_channels = asked.split_channels
        self.track = asked.track if asked.HasField("track") else None
        end = asked.end_seconds if asked.HasField("end_seconds") else math.inf
        self.excerpt = Excerpt(asked.start_seconds, end)


def language_name(code: str) -> str:
    """Gives "english" for "en", as OpenAI's API does. An unknown code stays as it is."""
    return _NAMES.get(code, code)


def language_code(typed: str) -> str:
    """Gives "en" for "EN", "en-US", "en_GB.UTF-8" or "English". An unknown name is only tidied."""
    parts = re.split(r"[-_. ]+", typed.strip().lower())
    return _CODES.get("-".join(parts)) or _CODES.get(parts[0], parts[0])


def _read_target_language(
    model: str, spec: SpeechSpec, asked: speech_pb2.TranscribeOptions
) -> str | None:
    if asked.task not in speech_pb2.Task.values():
        raise invalid(f"task {asked.task} is neither TASK_TRANSCRIBE nor TASK_TRANSLATE")
    typed = asked.target_language.strip()
    if typed and asked.task == speech_pb2.TASK_TRANSCRIBE:
        raise invalid("target_language asks for a translation; unset it, or the task transcribe")
    if not typed and asked.task != speech_pb2.TASK_TRANSLATE:
        return None
    if not spec.languages:
        raise invalid(f"{model} knows only English, so it cannot translate")
    if not spec.translates:
        example = "openai/whisper-large-v3"
        raise invalid(f"{model} was not trained to translate; serve one such as {example}")
    if (code := language_code(typed or "en")) not in spec.target_languages:
        known = ", ".join(spec.target_languages)
        raise invalid(f"{model} cannot translate into {typed[:40]!r}, only into {known}")
    return code


def _read_languages(
    model: str, spec: SpeechSpec, asked: speech_pb2.TranscribeOptions
) -> tuple[str | None, tuple[str, ...]]:
    def read(typed: str) -> str:
        code = language_code(typed)
        if not spec.languages and code != "en":
            raise invalid(f"{model} knows only English, not the language {typed[:40]!r}")
        if spec.languages and code not in spec.languages:
            if code in _NAMES:
                known = ", ".join(spec.languages)
                raise invalid(f"{model} does not know the language {typed[:40]!r}, only {known}")
            raise invalid(
                f"{model} does not know the language {typed[:40]!r}; give a code such as 'en', "
                "a name such as 'german', or nothing to have it detected"
            )
        return code

    candidates = tuple(dict.fromkeys(read(c) for c in asked.language_candidates if c.strip()))
    typed = asked.language.strip() or ("" if candidates else spec.default_language)
    if typed.lower() in ("", "auto"):
        return (None, candidates or tuple(spec.languages)) if spec.languages else ("en", ())
    language = read(typed)
    if candidates and language not in candidates:
        raise invalid(f"the language {language!r} is not among language_candidates; give only one")
    return language, ()


def _read_thresholds(asked: speech_pb2.TranscribeOptions) -> Thresholds:
    given = {field.name: value for field, value in asked.ListFields()}
    thresholds = Thresholds(
        compression_ratio=given.get("compression_ratio_threshold", 2.4),
        logprob=given.get("logprob_threshold", -1.0),
        no_speech=given.get("no_speech_threshold", 0.6),
        spare_clear_speech="no_speech_threshold" not in given,
    )
    # Written so that NaN fails each test.
    if not thresholds.compression_ratio > 0:
        raise invalid("compression_ratio_threshold must be above 0")
    if not thresholds.logprob <= 0:
        raise invalid("logprob_threshold must be at most 0")
    if not 0 <= thresholds.no_speech <= 1:
        raise invalid("no_speech_threshold must be from 0 to 1")
    return thresholds
