"""`fsdispatch progress`."""

import click


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, required=True)
def progress(words: tuple[str, ...]) -> None:
    """In a task: say how far it has come."""
    from fsdispatch.system.progress_file import post_progress

    if not post_progress(" ".join(words)):
        click.echo(f"progress: {' '.join(words)}", err=True)
