"""Made-up sentences that share no phrase by chance."""

import random

SYLLABLES = [a + b for a in "bdfgklmnprstv" for b in "aeiou"]


def prose(seed, sentences=2):
    chance = random.Random(repr(seed))
    words = ("".join(chance.choices(SYLLABLES, k=2)) for _ in iter(int, 1))
    return " ".join(
        " ".join(next(words) for _ in range(7)).capitalize() + "." for _ in range(sentences)
    )


def reworded(text, word="changed"):
    words = text.split(" ")
    return " ".join([*words[:3], word, *words[4:]])
