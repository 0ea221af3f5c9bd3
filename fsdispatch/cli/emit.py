"""`fsdispatch emit`."""

import click


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, required=True)
def emit(words: tuple[str, ...]) -> None:
    """In a task: post an intermediate result."""
    from fsdispatch.system.progress_file import post_result

    if not post_result(" ".join(words)):
        click.echo(f"emitted: {' '.join(words)}", err=True)
