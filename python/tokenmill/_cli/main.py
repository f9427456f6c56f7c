"""The `tokenmill` command."""

import sys
from typing import Annotated

import typer

import tokenmill
from tokenmill._cli import bench, check, serve, text
from tokenmill._cli.config_file import FaultsError
from tokenmill._cli.serve_command import ServeCommand
from tokenmill.errors import Error

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        # --max_batch_size, as TensorRT-LLM spells it, is --max-batch-size.
        "token_normalize_func": lambda word: word.replace("_", "-"),
    },
)
app.command("generate")(text.generate)
app.command("chat")(text.chat)
app.command("serve", cls=ServeCommand)(serve.serve)
app.command("check")(check.check)
app.add_typer(bench.app, name="bench")


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run and measure language models on an NVIDIA GPU or the CPU."""
    if version or context.invoked_subcommand is None:
        print(f"tokenmill {tokenmill.__version__}" if version else context.get_help())
        raise typer.Exit


def run(arguments: list[str]) -> int:
    """Runs a command line and returns its exit status. Each mistake takes one line."""
    try:
        return app(arguments, prog_name="tokenmill", standalone_mode=False) or 0
    except KeyboardInterrupt:
        return 130
    except FaultsError as error:
        for fault in error.args:
            _fail(fault, 1)
        return 1
    except (Error, ValueError, NotImplementedError) as error:
        return _fail(str(error), 1)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except Exception as error:
        # A usage error. Its class is click's or typer's own, depending on the release.
        if describe := getattr(error, "format_message", None):
            return _fail(f"{describe()} (see --help)", 2)
        raise


def _fail(message: str, status: int) -> int:
    print("tokenmill: error:", " ".join(message.splitlines()), file=sys.stderr)
    return status


def main() -> None:
    sys.exit(run(sys.argv[1:]))
