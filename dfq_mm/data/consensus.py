"""When cases that disagree with the rest are few enough to count as slips."""


def are_few(odd: int, total: int) -> bool:
    """Whether ``odd`` cases are at most two or a tenth of ``total``, and at most a quarter."""
    return odd <= max(2, total / 10) and 4 * odd <= total
