"""`batchwell schema`: print the JSON Schema of a config."""

from argparse import Namespace

from batchwell_service.config.schema import schema_text


def run(arguments: Namespace) -> int:
    print(schema_text(), end="")
    return 0
