from pathlib import Path

import click


@click.command(short_help="Repeat the JANUS paper's grid experiment.")
@click.option("--seeds", type=click.IntRange(2, 500), default=20, help="Independent runs, each with its own regimes.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder for janus.json and the training curves, janus.png.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def janus(seeds: int, out: Path | None, as_json: bool) -> None:
    """Repeat the JANUS paper's grid experiment over many seeds, beside its figures."""
    import msgspec
    from rich.console import Console

    from offmap.files import write_atomically
    from offmap_models.lab.janus.display import plot, render
    from offmap_models.lab.janus.summary import benchmark

    if out:
        out.mkdir(parents=True, exist_ok=True)
    results = benchmark(seeds)
    encoded = msgspec.json.format(msgspec.json.encode(results), indent=1)
    if as_json:
        click.echo(encoded)
    else:
        Console(markup=False, highlight=False, width=120).print(*render(results), sep="\n")
    if out:
        write_atomically(out / "janus.json", encoded + b"\n")
        plot(results, out / "janus.png")
