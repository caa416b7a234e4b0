"""Tells that a text has too many tokens without tokenizing all of it, which takes a second and 200 MB a megabyte."""

from optimum_tpu.text.tokenizer import Tokenizer

_PIECE_CHARACTERS = 16_384
_TOKENS_PER_CUT = 128  # far more than a cut can add, by splitting a word or a special token
_MAX_CHARACTERS_PER_TOKEN = 8  # twice what prose has


class LengthGauge:
    """Counts a text's tokens piece by piece. The count is never above that of the whole text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added_tokens = tokenizer.inner.added_tokens_decoder.values()
        self._swallows_space = any(token.lstrip or token.rstrip for token in added_tokens)  # however much there is

    def exceeds(self, text: str, most: int, may_guess: bool) -> bool:
        """Tells whether the text surely has more than `most` tokens.

        With `may_guess`, it says no as soon as the text looks as if it fits, so that such a one is not read twice.
        """
        if len(text) <= max(most, _PIECE_CHARACTERS):
            return False
        may_guess = may_guess and len(text) <= _MAX_CHARACTERS_PER_TOKEN * most
        count = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            stop = start + _PIECE_CHARACTERS
            count += self._count(text[start:stop])
            if count > most:
                return True
            if may_guess and count * len(text) <= most * stop:
                break
        return False

    def _count(self, piece: str) -> int:
        tokens = self._tokenizer.encode(piece.strip() if self._swallows_space else piece, add_special_tokens=False)
        return max(0, len(tokens) - _TOKENS_PER_CUT)
