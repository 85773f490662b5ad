"""A reward that differs between the completions of an untrained model, so that each has an advantage."""


def mean_character(completions: list[str], **_columns: object) -> list[float]:
    return [sum(ord(character) % 16 for character in text) / (len(text) or 1) for text in completions]
