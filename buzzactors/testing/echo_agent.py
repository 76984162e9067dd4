"""The scripted echo agent as a process: `python -m buzzactors.testing.echo_agent FOLDER`."""

import json
import os
import sys
from collections.abc import Iterator, MutableMapping
from pathlib import Path

import trio

from buzzactors.testing.agent import AgentRun, Script, ScriptedAgent, echo


class _Folder(MutableMapping[str, list[str]]):
    """Sessions that survive kill -9, one file each."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def __getitem__(self, id: str) -> list[str]:
        try:
            return list(json.loads((self._folder / f"{id}.json").read_text()))
        except FileNotFoundError:
            raise KeyError(id) from None

    def __setitem__(self, id: str, said: list[str]) -> None:
        draft = self._folder / "draft"
        draft.write_text(json.dumps(said))
        draft.replace(self._folder / f"{id}.json")

    def __delitem__(self, id: str) -> None:
        (self._folder / f"{id}.json").unlink()

    def __iter__(self) -> Iterator[str]:
        return (path.stem for path in self._folder.glob("*.json"))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def main(script: Script = echo) -> None:
    def write(line: bytes) -> None:
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()

    async def serve() -> int:
        agent = ScriptedAgent(script, saved=_Folder(Path(sys.argv[1])))
        return await AgentRun(agent, write).serve(trio.lowlevel.FdStream(os.dup(0)))

    sys.exit(trio.run(serve))


if __name__ == "__main__":
    main()
