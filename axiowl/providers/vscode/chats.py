"""Finding native chats in the files of every workspace. All of it blocks."""

from pathlib import Path

from axiowl.model import Reach, Sighting
from axiowl.providers import transcripts
from axiowl.providers.session_ids import is_plain_id
from axiowl.providers.vscode import chat_log, places
from axiowl.providers.vscode.windows import Windows

PROVIDER = "vscode_native"
NO_WINDOW = "no VS Code window with the AxiOwl extension has that chat's workspace open"


class Chats:
    def __init__(self, windows: Windows) -> None:
        self._windows = windows
        self.titles = transcripts.FileCache(lambda path: chat_log.title_in(transcripts.read(path)))
        self.states = transcripts.FileCache(lambda path: chat_log.replay(transcripts.read(path)))

    def find(self, session_id: str) -> Path | None:
        """Saving a workspace copies its chats, so an id may be in two folders: that of an open window wins."""

        def among(folders: list[Path]) -> Path | None:
            return next(filter(Path.exists, (folder / f"{session_id}.jsonl" for folder in folders)), None)

        if not is_plain_id(session_id):
            return None
        return among([window.chats for window in self._windows.open]) or among(self._folders())

    def one(self, session_id: str) -> Sighting | None:
        path = self.find(session_id)
        return self._sight(path, self._project(path.parent)) if path else None

    def all(self) -> list[Sighting]:
        found: dict[str, Sighting] = {}
        paths = set()
        for folder in self._folders():
            project = self._project(folder)
            for path in folder.glob("*.jsonl"):
                paths.add(str(path))
                if (seen := self._sight(path, project)) and (seen.is_open or seen.session_id not in found):
                    found[seen.session_id] = seen
        self.titles.keep_only(paths)
        self.states.keep_only(paths)
        return list(found.values())

    def holder_of(self, message_id: str, text: str, path: Path) -> Path | None:
        """The chat that has this text as a request: the one at `path`, or else another of its workspace."""
        for each in dict.fromkeys([path, *path.parent.glob("*.jsonl")]):
            if message_id.encode() in transcripts.read(each) and (chat := self.states.get(each)) and chat.holds(text):
                return each
        return None

    def _folders(self) -> list[Path]:
        return places.chat_folders(self._windows.roots())

    def _project(self, folder: Path) -> str:
        shown = [project for window in self._windows.owning(folder) for project in window.folders]
        return shown[0] if shown else places.project_of(folder)

    def _sight(self, path: Path, project: str) -> Sighting | None:
        if not is_plain_id(path.stem) or not (title := self.titles.get(path)):
            return None
        if self._windows.open and self._windows.owning(path.parent):
            return Sighting(PROVIDER, path.stem, title, project, Reach.WAKES_NOW, is_open=True)
        return Sighting(PROVIDER, path.stem, title, project, Reach.UNREACHABLE, waits_for=NO_WINDOW)
