"""How the benchmarks that have targets report on them."""


def verdict(passed: bool, figure: str) -> bool:
    """Prints the figure at once, so that a later failure does not lose it."""
    print(f"{'ok  ' if passed else 'MISS'} {figure}", flush=True)
    return passed
