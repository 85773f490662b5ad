"""Puts pictures among a document's tokens. None of a picture's tokens is a label."""

import base64
import io
import random
from collections.abc import Sequence

from runners.cell import Model
from runners.declared.prompts import Tokens
from runners.models.batch import IGNORED, Document, Picture
from runners.models.hf.config import load_config
from runners.models.vision import family_of

# By row. Rows are dealt out to the ranks in turn, so with an even dp, every second rank has no picture.
_COUNTS = (1, 0, 2, 0, 1, 0, 0, 0, 0, 0, 1, 0, 2, 0)
_LONGEST_SIDE = 3  # in tokens


class TokensWithPictures(Tokens):
    pictures: tuple[Picture, ...]


class Illustrator:
    def __init__(self, model: Model) -> None:
        family = family_of(load_config(model))
        assert family
        self.family = family

    def expanded(self, tokens: Tokens, files: Sequence[str]) -> TokensWithPictures:
        """`tokens` has the picture's token once for each of the `files`, which are in base64."""
        from PIL import Image

        images = (Image.open(io.BytesIO(base64.b64decode(file))) for file in files)
        return self._expanded(tokens, list(map(self.family.picture, images)))

    def _expanded(self, tokens: Tokens, pictures: Sequence[Picture]) -> TokensWithPictures:
        waiting, ids, labels = iter(pictures), [], []
        for token, label in zip(tokens.ids, tokens.labels or tokens.ids, strict=True):
            own = self.family.ids_of(next(waiting)) if token == self.family.token else [token]
            ids += own
            labels += [IGNORED] * len(own) if token == self.family.token else [label]
        return TokensWithPictures(ids=ids, labels=labels, pictures=pictures)

    def random_document(self, document: Document, row: int, rng: random.Random) -> Document:
        """The document with this row's number of pictures, of random sizes and at random places."""
        special = {getattr(self.family.config, field) for field in self.family.special_tokens}
        ids = [1 if token in special else token for token in document.ids]
        is_labelled = [False, *(label != IGNORED for label in document.labels[:-1])]
        pictures = [self._noise(rng) for _ in range(_COUNTS[row % len(_COUNTS)])]
        for _ in pictures:
            place = rng.randrange(len(ids) // 2 + 1)
            ids.insert(place, self.family.token)
            is_labelled.insert(place, False)
        labels = [token if has_label else IGNORED for token, has_label in zip(ids, is_labelled, strict=True)]
        tokens = self._expanded(Tokens(ids=ids, labels=labels), pictures)
        assert tokens.labels
        return Document(ids=tokens.ids, labels=(*tokens.labels[1:], IGNORED), pictures=tokens.pictures)

    def _noise(self, rng: random.Random) -> Picture:
        from PIL import Image

        width, height = (self.family.token_side * rng.randint(1, _LONGEST_SIDE) for _ in range(2))
        return self.family.picture(Image.frombytes("RGB", (width, height), rng.randbytes(3 * width * height)))

    def cut(self, document: Document, pictures: Sequence[Picture]) -> Document:
        """The document with the pictures that its length has left whole. It ends before any other."""
        places = [place for place, token in enumerate(document.ids) if token == self.family.token]
        kept = []
        for picture in pictures:
            if len(places) < picture.num_tokens:
                break
            kept.append(picture)
            del places[: picture.num_tokens]
        stop = places[0] if places else len(document.ids)
        return Document(ids=document.ids[:stop], labels=document.labels[:stop], pictures=kept)
