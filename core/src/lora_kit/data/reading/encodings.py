"""Works out a file's text encoding, or says that it cannot."""

import codecs
import io
import re
from typing import IO

from lora_kit.common import LoraKitError
from lora_kit.data.reading.rows import BAD_BYTE

MARK_BAD_BYTES = "lora-kit-mark"
codecs.register_error(MARK_BAD_BYTES, lambda error: (BAD_BYTE, error.end))

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# A file that is ASCII this far is read as UTF-8. Other bytes after that fail their rows.
_ASCII_ENOUGH = 64 << 20
_SAMPLE_BYTES = 1 << 16
_HIGH_WORD = re.compile(rb"[A-Za-z]{0,20}[\x80-\xff][A-Za-z\x80-\xff]{0,40}")
_WESTERN_ALPHABETS = [
    set(letters)
    for letters in ("àâæçéèêëîïôœùûü", "äöüßé", "áéíñóúü", "áâãàçéêíóôõú", "àèéìíïòóùúç", "åæøé", "åäöé", "áæðéíóöúýþ")
]
_BETWEEN_WORDS = re.compile("[\xa0\xad\u2013\u2014\u2018\u2019\xb4“”„…«»•·€£¢°ºª©®™§±\xd7÷µ]|^[¿¡¥½¼¾]|[²³]$")


def check_encoding(name: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(b"text"), name, MARK_BAD_BYTES)
    except (LookupError, ValueError):
        raise LoraKitError(f"--encoding {name!r} is unknown. Use a name such as utf-8, cp1252 or gbk.") from None


def choose_encoding(file: IO[bytes], name: str, given: str | None) -> str:
    """The codec for a file. A byte-order mark is certain, so it comes before the encoding that was given."""
    head = file.read(4096)
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    wide = _wide_encoding(head)
    if given:
        codec = codecs.lookup(given).name
        if codec in ("utf-16", "utf-32"):  # these refuse a file with no mark
            return wide if wide and wide.startswith(codec) else f"{codec}-le"
        return codec
    file.seek(0)
    return wide or _narrow_encoding(file, name)


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32 with no mark, which show by the NULs that pad their ASCII characters."""
    if b"\0" not in head:
        return None
    readings = {}
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        text = codecs.getincrementaldecoder(encoding)(MARK_BAD_BYTES).decode(head)
        if text and BAD_BYTE not in text and text.count("\0") * 20 <= len(text):
            readings[encoding] = text
    if not readings:
        return None
    encoding = max(readings, key=lambda encoding: _ascii_count(readings[encoding]) / len(readings[encoding]))
    text = readings[encoding]
    # Other scripts have little ASCII but their line ends. Read byte by byte, they are full of noise.
    noise = len(re.findall("[\x01-\x08\x0e-\x1a\ufffd]", head.decode(errors="replace")))
    is_other_script = "\n" in text and noise * 5 > len(text)
    return encoding if _ascii_count(text) * 2 > len(text) or is_other_script else None


def _ascii_count(text: str) -> int:
    return len(text.encode("ascii", "ignore"))


def _narrow_encoding(file: IO[bytes], name: str) -> str:
    """UTF-8 if most of what is beyond ASCII is valid UTF-8; Windows-1252 if none is and it reads as Western text."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    valid = invalid = 0
    line, first_bad_line = 1, 0
    sample = b""
    while block := file.read(1 << 20):
        text = decoder.decode(block, final=len(block) < 1 << 20)
        if not text.isascii():
            good = text.encode(errors="ignore").decode()
            valid += len(good) - _ascii_count(good)
            invalid += len(text) - len(good)
            if len(good) < len(text) and len(sample) < _SAMPLE_BYTES:
                sample += b"\n".join(part for part in block.splitlines() if not part.isascii()) + b"\n"
            if not first_bad_line and (bad := re.search("[\udc80-\udcff]", text)):
                first_bad_line = line + text.count("\n", 0, bad.start())
        if not invalid and (valid or file.tell() >= _ASCII_ENOUGH):
            break
        line += block.count(b"\n")
    words = _HIGH_WORD.findall(sample)[:2000]
    # A word or two in a Chinese or Japanese code page can pass for UTF-8 by chance, but seldom most of them.
    if valid >= invalid:
        return "utf-8"
    if not valid and sum(not _is_western(word) for word in words) * 20 <= len(words):
        return "cp1252"
    raise LoraKitError(
        f"{name}, line {first_bad_line}: this is not UTF-8, and the file's encoding is not certain. Save it as UTF-8, "
        f"or give --encoding, such as {_likely_encodings(sample[:_SAMPLE_BYTES])}. "
        "If it is UTF-8 with some damaged rows, give --encoding utf-8."
    )


def _is_western(word: bytes) -> bool:
    """Whether a word makes sense in Windows-1252. Words in other code pages mix alphabets, cases and symbols."""
    for part in _BETWEEN_WORDS.split(word.decode("cp1252", "replace")):
        accented = [letter for letter in part.lower() if not letter.isascii()]
        if not accented:
            continue
        has_one_case = part[1:] in (part[1:].lower(), part[1:].upper()) and not (
            part[0].islower() and part[1:].isupper()
        )
        is_mostly_ascii = len(accented) * 3 <= len(part) * 2 or len(part) == 1
        if not (has_one_case and is_mostly_ascii and any(known.issuperset(accented) for known in _WESTERN_ALPHABETS)):
            return False
    return True


def _likely_encodings(sample: bytes) -> str:
    import charset_normalizer

    common = ["cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp850", "mac_roman"]
    matches = charset_normalizer.from_bytes(sample, cp_isolation=[*common, "gb18030", "big5", "cp932", "cp949"])
    return " or ".join([match.encoding for match in matches][:3] or ["cp1252", "cp1250", "gb18030"])
