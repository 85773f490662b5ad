"""Has the name of an installed package."""


def tabulate():
    pass
