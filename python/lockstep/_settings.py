"""Keyword arguments as the C library's settings, which are the command's options."""

import difflib
import functools
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from ctypes import byref, c_void_p
from pathlib import Path
from typing import Any

from lockstep._native import Handle, SettingInfo, bytes_of, check, library
from lockstep._world import world
from lockstep.errors import InputError

RUN_MODEL = "initial.onnx"
Setting = bool | int | float | str | os.PathLike[str] | Sequence[float] | Sequence[str] | None


@functools.cache
def _table() -> dict[str, SettingInfo]:
    found = itertools.takewhile(bool, map(library().lk_setting_at, itertools.count()))
    return {info.contents.name.decode().replace("-", "_"): info.contents for info in found}


def _info(name: str, use: int) -> SettingInfo:
    if name not in _table():
        close = difflib.get_close_matches(name, _table(), n=1, cutoff=0.5)
        spelled_out = f"{name.replace('_', ' ')} (".encode()  # As "learning rate (default ...)".
        close += [key for key, info in _table().items() if info.help.startswith(spelled_out)]
        hint = f"; did you mean '{close[0]}'?" if close else ""
        raise InputError(f"there is no setting '{name}'{hint}")
    if not _table()[name].uses & use:
        raise InputError(f"the setting '{name}' does not apply to this call")
    return _table()[name]


def _texts(info: SettingInfo, value: Setting) -> list[str]:
    if isinstance(value, bool):
        return [str(value).lower()]
    if isinstance(value, os.PathLike):
        return [os.fspath(value)]
    if isinstance(value, list | tuple):
        parts = [str(part) for part in value]
        return parts if info.argument == b"GLOB" else [",".join(parts)]
    return [] if value is None else [str(value)]


def make_settings(given: Mapping[str, Setting], use: int) -> Handle:
    pointer = c_void_p()
    check(library().lk_settings_create(byref(pointer)))
    settings = Handle(pointer, library().lk_settings_destroy)
    for name, value in given.items():
        info = _info(name, use)
        for text in _texts(info, value):
            check(library().lk_settings_set(settings.address, info.name, bytes_of(text)))
    return settings


def stored_settings(run: str | os.PathLike[str]) -> dict[str, Any]:
    """Those of the run in this folder, or none. The trainer checks the file, and names a fault."""

    def read() -> bytes:
        try:
            Path(run, RUN_MODEL).stat()  # A job may have been killed before it wrote this.
            return json.dumps(json.loads(Path(run, "run.json").read_bytes())["settings"]).encode()
        except (OSError, ValueError, LookupError, TypeError):
            return b"{}"

    return dict(json.loads(world().from_first_rank("opening a run", read)))
