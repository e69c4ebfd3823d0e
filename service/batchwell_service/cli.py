"""The command line: its arguments and its exit statuses."""

import argparse
import gc
import importlib
import io
import itertools
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence

_TARGET = "a .toml config, a data path or URL, or file.py:name"
_USUAL_INTERVAL = "10s"
_SERVER_FLAGS = {
    "host": ("H", "the address to listen on (default 127.0.0.1)"),
    "port": ("P", "0 picks a free one (default 8470)"),
    "workers": ("N", "worker processes (default: the CPUs that may be used)"),
    "memory": ("SIZE", "for all finished batches (default 1GiB)"),
    "cache": ("SIZE", "for decoded samples; 0 turns it off (default: half of what is free)"),
    "log_format": ("FORMAT", "text (the default) or json"),
    "tls_cert": ("FILE", "serve HTTPS with this PEM certificate"),
    "tls_key": ("FILE", "the certificate's private key"),
}


def _parser() -> argparse.ArgumentParser:
    from batchwell import __version__

    parser = argparse.ArgumentParser(prog="batchwell", description="Serve training batches. Every batch has a URL.")
    parser.add_argument("--version", action="version", version=f"batchwell {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, help: str, *server_flags: str) -> argparse.ArgumentParser:
        # No abbreviations: a flag added later would break a script that relied on one.
        sub = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        for key in server_flags:
            metavar, text = _SERVER_FLAGS[key]
            sub.add_argument(f"--{key.replace('_', '-')}", dest=f"server_{key}", metavar=metavar, help=text)
        return sub

    serve = command("serve", "serve batches to trainers", *_SERVER_FLAGS)
    serve.add_argument("target", metavar="TARGET", help=_TARGET)
    serve.add_argument(
        "--no-auth",
        dest="server_no_auth",
        action="store_const",
        const="true",
        help="need no token (BATCHWELL_TOKEN) beyond loopback",
    )

    serve.add_argument(
        "--log-metrics",
        dest="server_log_metrics",
        nargs="?",
        const=_USUAL_INTERVAL,
        metavar="EVERY",
        help=f"also print the metrics' lines to stdout (by default every {_USUAL_INTERVAL})",
    )

    serve.add_argument("--ray", metavar="ADDRESS", help="run replicas on this Ray cluster: HOST:PORT, or auto")
    serve.add_argument("--replicas", type=_positive, metavar="N", help="with --ray: how many (default 1)")

    scale = command("scale", "change how many replicas a service on Ray has")
    scale.add_argument("url", metavar="URL")
    scale.add_argument("replicas", type=_positive, metavar="N")

    reload = command("reload", "make a running service read its config again, without a gap for its trainers")
    reload.add_argument("urls", metavar="URL", nargs="+", help="the service, or each of its replicas")
    reload.add_argument("--dry-run", action="store_true", help="only say what would change")

    check = command("check", "open everything, build batches in two processes and report problems", "workers", "memory")
    check.add_argument("target", metavar="TARGET", help=_TARGET)
    check.add_argument("--stream", metavar="NAME", help="check only this stream")
    how = check.add_mutually_exclusive_group()
    how.add_argument("--all", action="store_true", help="also read every sample, and list the bad ones")
    how.add_argument("--inline", action="store_true", help="run in this process, so that a debugger works")
    check.add_argument("--id", type=int, metavar="N", help="with --inline: build only this sample")

    command("schema", "print the JSON Schema with which an editor completes and checks a config")

    prepare = command("prepare", "do every pass over the data and unpack it now, and print a summary", "workers")
    prepare.add_argument("target", metavar="TARGET", help=_TARGET)
    prepare.add_argument("--ray", metavar="ADDRESS", help="share the work among a Ray cluster: HOST:PORT, or auto")

    snapshot = command("snapshot", "record which files each stream has, so that data can grow during a run", "workers")
    snapshot.add_argument("target", metavar="CONFIG", help="a .toml file; the snapshot is the .lock file beside it")
    snapshot.add_argument(
        "--epoch", type=_positive, metavar="N", help="take in added and removed files from epoch N on"
    )
    snapshot.add_argument(
        "--move", type=_positive, metavar="M", help="start the last generation, which is at epoch M, at --epoch instead"
    )
    snapshot.add_argument("--stream", metavar="NAME", help="add only to this stream, and to others over the same files")

    cache = command("cache", "list what the cache folder holds, and remove what is not used")
    cache.add_argument("--prune", action="store_true", help="remove what no running service holds")
    cache.add_argument("--older-than", metavar="AGE", help="only what has not been used for so long, such as 30d")

    pull = command("pull", "drain a stream and print its speed")
    pull.add_argument("url", metavar="URL")
    pull.add_argument("stream", metavar="STREAM", nargs="?", default="default")
    pull.add_argument("--transport", choices=["auto", "http", "ws"], default="http")
    pull.add_argument("--compress", action="store_true", help="ask for compressed frames")
    pull.add_argument("--batch-size", type=int, metavar="N")
    pull.add_argument("--timeout", type=float, default=10.0, metavar="S", help="seconds to keep trying (default 10)")
    until = pull.add_mutually_exclusive_group()
    until.add_argument("--epochs", type=_positive, metavar="N", help="stop after N epochs (default 1)")
    until.add_argument("--steps", type=_positive, metavar="N", help="stop after N batches")
    until.add_argument("--seconds", type=_positive, metavar="S", help="stop after S seconds")

    status = command("status", "say what a running service is doing, and what holds each stream back")
    status.add_argument("url", metavar="URL")
    status.add_argument("--json", action="store_true", help="print the status as JSON")
    status.add_argument("--timeout", type=float, default=5.0, metavar="S", help="seconds to keep trying (default 5)")

    demo = command("demo", "make a small data set, serve it and train on it", "port", "workers")
    demo.add_argument("--keep-serving", action="store_true", help="leave the service up until Ctrl-C")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _spelt_out(words: Sequence[str]) -> list[str]:
    """Give a bare `--log-metrics` its default interval, so that argparse does not take TARGET for the interval."""
    return [
        f"{word}={_USUAL_INTERVAL}" if word == "--log-metrics" and not re.fullmatch(r"[\d.]+ ?[a-z]*", after) else word
        for word, after in itertools.pairwise([*words, ""])
    ]


def _parse(words: list[str]) -> argparse.Namespace:
    if any(word.partition("=")[0] == "--token" for word in words):
        _parser().error("other users can read a command line, so the token is taken from BATCHWELL_TOKEN alone.")
    return _parser().parse_args(words)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = None
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM cleans up as Ctrl-C does
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        arguments = _parse(_spelt_out(sys.argv[1:] if argv is None else argv))
        return _run(arguments)
    except KeyboardInterrupt:
        return 1 if arguments and arguments.command in ("check", "prepare", "snapshot", "cache") else 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # avoids a second error when Python exits
        return 1


def _run(arguments: argparse.Namespace) -> int:
    from batchwell.errors import ConfigError, Error, RequestError
    from batchwell_service.runtime.console import log_to_stderr, set_log_format

    log_to_stderr(logging.INFO)
    set_log_format(getattr(arguments, "server_log_format", None) or os.environ.get("BATCHWELL_SERVER_LOG_FORMAT", ""))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may not encode × or a file's name
    try:
        if sys.platform == "win32" and arguments.command not in ("pull", "reload", "scale", "status"):
            raise ConfigError("the service runs on Linux and macOS. On Windows, use WSL.")
        command = importlib.import_module(f"batchwell_service.commands.{arguments.command}")
        gc.freeze()
        status: int = command.run(arguments)
    except Error as error:
        logging.getLogger("batchwell").error("%s", error, extra={"is_last": True})
        return 2 if isinstance(error, ConfigError | RequestError) else 1
    return status
