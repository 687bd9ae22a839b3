"""Real VS Code: code-server, with each window a page in headless Chromium and a test extension as its chat agent."""

import base64
import json
import os
import re
import shlex
import shutil
import subprocess
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.rig import programs, vendors
from tests.rig.home import until
from tests.rig.model import Turn

PIN = "4.114.0"
SLOW = 120
SCREENSHOTS = os.environ.get("AXIOWL_TEST_SCREENSHOTS")
"""A folder for a picture of each window as its test ends."""
CHAT = "workbench.action.chat."
SETTINGS = {
    "chat.disableAIFeatures": False,
    "chat.tools.global.autoApprove": True,
    "editor.cursorBlinking": "solid",
    "workbench.reduceMotion": "on",
    "workbench.startupEditor": "none",
}
PARTICIPANT = {
    "publisher": "test",
    "name": "participant",
    "version": "1.0.0",
    "engines": {"vscode": "^1.114.0"},
    "main": "main.js",
    "activationEvents": ["*"],
    "enabledApiProposals": ["defaultChatParticipant", "chatParticipantPrivate", "chatProvider"],
    "contributes": {
        "languageModelChatProviders": [{"vendor": "scripted", "displayName": "Scripted"}],
        "chatParticipants": [
            {
                "id": "test.participant",
                "name": "scripted",
                "isDefault": True,
                "modes": ["ask", "edit", "agent"],
                "locations": ["panel"],
            }
        ],
    },
}


def _install(folder):
    env = folder / "env"
    programs.run_installer("micromamba", "create", "-y", "-p", env, "-c", "conda-forge", f"code-server={PIN}")
    # Git, the language servers and their like play no part, and take most of the time that a window needs to start.
    for manifest in env.glob("share/code-server/lib/vscode/extensions/*/package.json"):
        if "main" in json.loads(manifest.read_text("utf-8")):
            shutil.rmtree(manifest.parent)
    # The package's own launcher splits arguments at spaces, and keeps every user's extensions in its prefix.
    launcher = folder / "bin" / "code-server"
    launcher.parent.mkdir()
    start = shlex.join([str(env / "bin" / "node"), str(env / "share/code-server/out/node/entry.js")])
    launcher.write_text(f'#!/bin/sh\nexec {start} "$@"\n')
    launcher.chmod(0o755)


programs.INSTALLERS["code-server"] = (PIN, _install)


class Browser:
    """Playwright keeps an event loop running in its thread, so it gets a thread of its own."""

    def __init__(self, env):
        from playwright.sync_api import sync_playwright

        self._thread = ThreadPoolExecutor(1)
        self._playwright = self.do(lambda: sync_playwright().start())
        flags = ["--no-sandbox", "--disable-background-networking", "--disable-gpu"]
        options = {"executable_path": programs.locate("chromium"), "args": flags, "env": env}
        # One context, since a browser's own storage holds the index of chats.
        size = {"width": 1100, "height": 900}
        self.context = self.do(lambda: self._playwright.chromium.launch(**options).new_context(viewport=size))

    def do(self, act):
        return self._thread.submit(act).result()

    def close(self):
        self.do(self._playwright.stop)
        self._thread.shutdown()


class Window:
    def __init__(self, vendor, folder):
        self.vendor, self.folder = vendor, folder
        self._page = vendor.browser.do(vendor.browser.context.new_page)
        self.page(lambda page: page.set_default_timeout(SLOW * 1000))
        self.page(lambda page: page.goto(f"{vendor.url}/?folder={folder}", wait_until="commit"))

    def page(self, act):
        return self.vendor.browser.do(lambda: act(self._page))

    @property
    def _host(self):
        return until(lambda: self.vendor.hosts.get(str(self.folder)), SLOW, "the window did not start")

    def command(self, *words):
        request = urllib.request.Request(f"http://127.0.0.1:{self._host['port']}", json.dumps(words).encode())
        urllib.request.urlopen(request, timeout=SLOW).close()

    def texts(self, selector):
        found = self.page(lambda page: page.locator(f"{selector} >> visible=true").all_inner_texts())
        return [text.replace("\xa0", " ") for text in found]

    def click(self, selector):
        self.page(lambda page: page.locator(selector).first.click())

    def start_chat(self, title, opener="workbench.action.openChat"):
        """In an editor tab, unless another command opens it."""
        self.command(opener)
        hello = f"hello {uuid.uuid4()}"
        self.command(CHAT + "submit", {"inputValue": hello})
        chat = Chat(self, self.vendor.model.sees(hello, SLOW).session, title)
        until(lambda: self._retitles(chat), SLOW, "the chat was not saved")
        return chat

    def _retitles(self, chat):
        """A window that has just started takes the command for a prompt."""
        until(lambda: not self.texts(".chat-response-loading"), SLOW)
        words, model = f"/rename {chat.title}", self.vendor.model
        misheard = len(model.turns_with(words))
        self.command(CHAT + "submit", {"inputValue": words})
        until(lambda: chat.is_titled() or len(model.turns_with(words)) > misheard, SLOW)
        return chat.is_titled() or time.sleep(1)

    def photograph(self, name):
        if SCREENSHOTS:
            self.page(lambda page: page.screenshot(path=Path(SCREENSHOTS, f"{name}-{self.folder.name}.png")))

    def close(self):
        host = self._forget()
        self.page(lambda page: page.goto("about:blank"))
        until(lambda: not host.is_running(), SLOW, "the extension host outlived its window")

    def _forget(self):
        del self.vendor.windows[self.folder]
        return psutil.Process(self.vendor.hosts.pop(str(self.folder))["pid"])

    def kill(self):
        self._forget().kill()
        self.page(lambda page: page.goto("about:blank"))


class Chat(vendors.Session):
    def __init__(self, window, session_id, title):
        self.window, self.id, self.title = window, session_id, title

    def is_titled(self):
        title = re.compile(r'"customTitle"(\],"v")?:' + re.escape(json.dumps(self.title)))
        files = self.window.vendor.data.glob(f"User/workspaceStorage/*/chatSessions/{self.id}.jsonl")
        return any(title.search(file.read_text("utf-8", "replace")) for file in files)

    def focus(self):
        name = base64.urlsafe_b64encode(self.id.encode()).decode().rstrip("=")
        resource = {"uri": f"vscode-chat-session://local/{name}"}
        self.window.command(CHAT + "openSessionInEditorGroup", {"resource": resource})

    def shows(self, text):
        def is_on_screen():
            self.focus()  # again and again, since a delivery that is just ending gives the previous tab back
            return text in "".join(self.window.texts(".editor-instance .interactive-item-container"))

        until(is_on_screen, SLOW)

    def prompt(self, text):
        self.focus()
        self.window.command(CHAT + "submit", {"inputValue": text})

    def close(self):
        self.focus()
        self.window.command("workbench.action.closeActiveEditor")

    def kill(self):
        self.window.kill()


class VsCode(vendors.Vendor):
    provider = "vscode_native"
    needs = ("code-server", "chromium")
    resumes = False

    def __init__(self, home, model):
        super().__init__(home, model)
        self.program = home.add_program("code-server")
        self.data = home.path / ".local" / "share" / "code-server"
        self.hosts, self.windows, self.browser = {}, {}, None
        model.dialects["/vscode/window"] = lambda _, __, host: self.hosts.update({host["folder"]: host}) or {}
        model.dialects["/vscode/turn"] = _decide
        participant = self.data / "extensions" / "test.participant-1.0.0"
        participant.mkdir(parents=True)
        (participant / "package.json").write_text(json.dumps(PARTICIPANT))
        shutil.copy(Path(__file__).with_name("vscode_participant.js"), participant / "main.js")
        (self.data / "User").mkdir()
        self.configure()

    def configure(self, changes=None):
        (self.data / "User" / "settings.json").write_text(json.dumps(SETTINGS | (changes or {})))

    def _start(self):
        flags = "--auth none --bind-addr 127.0.0.1:0 --disable-telemetry --disable-update-check"
        flags += " --disable-workspace-trust --enable-proposed-api test.participant"
        log = self.home.path / "code-server.log"
        with log.open("wb") as output:
            env = self.home.env | {"TEST_MODEL_URL": self.model.url, "EXTENSIONS_GALLERY": "{}"}
            subprocess.Popen([self.program, *flags.split()], env=env, stdout=output, stderr=output, cwd=self.home.path)
        self.browser = Browser(self.home.env)
        until(lambda: "listening on http" in log.read_text(), SLOW, log.read_text)
        self.url = log.read_text().partition("listening on ")[2].split()[0].rstrip("/")

    def window(self, folder):
        """Returns while it is still starting."""
        if not self.browser:
            self._start()
        if folder not in self.windows:
            self.windows[folder] = Window(self, folder)
        return self.windows[folder]

    def open(self, title):
        return self.window(self.home.project).start_chat(title)

    def close(self):
        if self.browser:
            self.browser.close()


def _decide(model, _, body):
    return vars(model.decide(Turn(body["session"], body["text"], body.get("results", []), body)))


VENDORS = [VsCode]
