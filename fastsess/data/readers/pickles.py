"""Unpickling of lists, tuples, numbers and text, and of nothing else."""

import io
import pickle
import pickletools
import re
from pathlib import Path
from typing import Any, NoReturn

from fastsess.errors import InputError

# Runs of the usual harmless opcodes, skipped at C speed: small ints, list building and memo entries under 2**22.
_COMMON_OPCODES = re.compile(rb"(?:M..|K.|J....|[\](ea\x94]|[qh].|r..[\x00-\x3f]\x00|j....)*+", re.DOTALL)
_PLAIN_OPCODES = re.compile(
    r"PROTO|FRAME|STOP|MARK|NONE|NEWTRUE|NEWFALSE|INT|LONG1?|(BIN)?FLOAT|LIST|(EMPTY_)?TUPLE[123]?|GET"
    r"|(SHORT_)?(BIN)?(STRING|UNICODE)"
)
_GLOBAL_OPCODES = ("GLOBAL", "STACK_GLOBAL", "INST")
_HEADER_PATTERN = re.compile(rb"\x80[\x02-\x05]|\(+lp\d+\r?\n|\(*\]q[\x00\x01]")


def is_pickle(path: Path) -> bool:
    """Detect a pickle by its header, since standard splits give pickles the suffix .txt."""
    with path.open("rb") as file:
        return _HEADER_PATTERN.match(file.read(16)) is not None


def load_plain_pickle(path: Path) -> Any:
    data = path.read_bytes()
    try:
        _check_opcodes(data)
        return _PlainUnpickler(io.BytesIO(data), encoding="utf-8").load()
    except InputError as error:
        raise InputError(f"{path} holds {error}; only lists and tuples of ids are unpickled") from None
    except (pickle.UnpicklingError, ValueError, EOFError, AttributeError, OverflowError, TypeError) as error:
        raise InputError(f"{path} is not a readable pickle: {error}") from None


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise InputError(f"{module}.{name}"[:200])


def _check_opcodes(data: bytes) -> None:
    """Reject opcodes that can exhaust time (hashing nested tuples) or memory (a large memo index)."""
    stream = io.BytesIO(data)
    opcodes = pickletools.genops(stream)
    while True:
        common_run = _COMMON_OPCODES.match(data, stream.tell())
        assert common_run is not None
        stream.seek(common_run.end())
        opcode, argument, _ = next(opcodes)
        if opcode.name == "STOP" or opcode.name in _GLOBAL_OPCODES:  # find_class rejects a global and reports its name
            return
        if opcode.name in ("PUT", "LONG_BINPUT"):
            if int(argument or 0) > len(data):
                raise ValueError(f"memo index {argument} lies beyond the file")
        elif not _PLAIN_OPCODES.fullmatch(opcode.name):
            raise InputError(f"a {opcode.stack_after[-1].name if opcode.stack_after else 'pickle'} ({opcode.name})")
