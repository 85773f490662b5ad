"""Documents of unequal length, with unequal numbers of labels."""

import random


def documents(count=96):
    rng = random.Random(0)
    rows = []
    for _ in range(count):
        ids = [rng.randrange(1, 250) for _ in range(rng.choice([6, 9, 30]))]
        rows.append({"input_ids": ids, "labels": [-100] * 3 + ids[3:]})
    return rows
