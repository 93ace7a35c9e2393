"""Print a table in Markdown, a row at a time."""


def header(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
