"""The two ways in which a rule says no."""


class Refusal(Exception):
    """A near match that must not be rewritten. The message says why."""


class Choice(Refusal):
    """A match that could be rewritten, but is faster as it is. The message says why."""
