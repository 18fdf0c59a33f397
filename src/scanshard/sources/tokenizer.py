"""Tokenizers: from the Hugging Face Hub, from a file, or learnt from the training text."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property, lru_cache

from scanshard.fields.tokens import TOKENIZER
from scanshard.support import storage
from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.hub import hub_file, repository_of

MULTILINGUAL = "distilbert/distilbert-base-multilingual-cased"

_SPECIAL = ("[PAD]", "[UNK]")
_VOCABULARY_SIZE = 30_000
_LEAST_COUNT = 4
_STEM_LENGTHS, _ENDING_LENGTHS = range(2, 8), range(2, 5)


def load_tokenizer(name: str) -> bytes:
    """A tokenizer as JSON, from a hub name, a tokenizer.json, or a WordPiece vocab.txt."""
    is_file = name.startswith(("/", "gs://"))
    content = storage.read_bytes(name) if is_file else _from_hub(name)
    try:
        if name.endswith(".txt"):
            content = _word_pieces(content.decode("utf-8-sig").removesuffix("\n").replace("\r\n", "\n").split("\n"))
        encoder_of(content).encode("a")
    except Exception as error:
        raise ScanshardError(
            f"{name} is no tokenizer ({one_line(error)}). Give a tokenizer.json or a vocab.txt."
        ) from error
    return content


def _from_hub(name: str) -> bytes:
    repository = repository_of(name)
    try:
        return storage.read_bytes(hub_file(repository, TOKENIZER))
    except Exception as error:
        raise ScanshardError(
            f"Cannot fetch the tokenizer '{name}' from huggingface.co ({one_line(error)[:120]}). "
            "Check the name and the network, give a file, or use --tokenizer fit."
        ) from error


def fit_tokenizer(texts: Iterable[tuple[str | None, str]]) -> bytes:
    """A cased WordPiece vocabulary of every letter, and the commonest words, stems and endings.

    Each text comes after its patient, if that is known. A patient's word counts once, or a name would become a token.
    """
    words, of_nobody, of_patients = Counter[str](), Counter[str](), defaultdict[str, set[str]](set)
    for patient, text in texts:
        (of_patients[patient] if patient else of_nobody).update(text.split())
    for written, count in of_nobody.items():
        for word in _words_in(written):
            words[word] += count
    for own in of_patients.values():
        words.update({word for written in own for word in _words_in(written)})
    pieces: dict[str, int] = defaultdict(int)
    for word, count in words.items():
        for stem in {word, *[word[:length] for length in _STEM_LENGTHS]}:
            pieces[stem] += count
        for length in _ENDING_LENGTHS[: max(len(word) - _ENDING_LENGTHS.start, 0)]:
            pieces[f"##{word[-length:]}"] += count
    letters = sorted({letter for word in words for letter in word})
    common = sorted(
        (piece for piece in pieces if pieces[piece] >= _LEAST_COUNT), key=lambda piece: (-pieces[piece], piece)
    )
    return _word_pieces(
        [*_SPECIAL, *letters, *(f"##{letter}" for letter in letters), *common[:_VOCABULARY_SIZE]], unique=True
    )


def _words_in(written: str) -> list[str]:
    return [written] if written.isalpha() else re.findall(r"[^\W_]+|\S", written)


def _word_pieces(pieces: list[str], unique: bool = False) -> bytes:
    import tokenizers

    vocabulary = {piece: number for number, piece in enumerate(dict.fromkeys(pieces) if unique else pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=False, strip_accents=False)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    return tokenizer.to_str().encode()


class Encoder:
    """Turns texts into tokens with a stored tokenizer."""

    def __init__(self, content: bytes) -> None:
        import tokenizers

        self._compiled = tokenizers.Tokenizer.from_str(content.decode()).compile()

    @cached_property
    def vocabulary(self) -> int:
        return max(self._compiled.get_vocab().values()) + 1

    def encode(self, text: str, most: int | None = None) -> list[int]:
        """Returns a text's tokens. With `most`, the text is cut so that its opening and closing tokens still fit."""
        import tokenizers

        cut = tokenizers.Truncation(max_length=most) if most else None
        # A comment that spells "[PAD]" is text, not padding.
        return list(self._compiled.encode(text, encode_special_tokens=True, padding=None, truncation=cut).ids)


encoder_of = lru_cache(maxsize=4)(Encoder)  # a large vocabulary takes a second to load
