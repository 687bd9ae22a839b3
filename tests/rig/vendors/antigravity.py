"""The app and agy need an account, so they are fakes: see fake_antigravity.py. The harness in Google's SDK is real."""

import json
import subprocess
import sys

from tests.rig import chat_completions, programs
from tests.rig.vendors import Vendor, fake_antigravity, fake_host

HARNESS, PIN = "antigravity-harness", "0.1.22"
_LARGEST_BODY = 47_000
_SCRIPT = """
import asyncio, json, sys
from google.antigravity import Agent, LocalOpenAIAgentConfig, types
from google.antigravity.hooks import policy

async def main(url, saved, server):
    servers = [types.McpStdioServer(name="axiowl", **json.loads(server))]
    config = LocalOpenAIAgentConfig(
        model="m", base_url=url, save_dir=saved, policies=[policy.allow_all()], mcp_servers=servers
    )
    async with Agent(config) as agent:
        while line := await asyncio.to_thread(sys.stdin.readline):
            await (await agent.chat(json.loads(line))).text()
            print(agent.conversation_id, flush=True)

asyncio.run(main(*sys.argv[1:]))
"""


def _install(folder):
    programs.run_installer(sys.executable, "-m", "venv", str(folder))
    programs.run_installer(str(folder / "bin" / "python"), "-m", "pip", "install", f"google-antigravity=={PIN}")
    (folder / "bin" / HARNESS).symlink_to("python")


programs.INSTALLERS[HARNESS] = PIN, _install


def _spell(action):
    labels = {"toolSummary": "Test", "toolAction": "Testing"}
    if not action.tool.startswith("axiowl_"):
        return action.tool, action.arguments | labels
    return "call_mcp_tool", {"ServerName": "axiowl", "ToolName": action.tool, "Arguments": action.arguments, **labels}


class Harness:
    """One conversation in the real harness, with the MCP entry that `setup` wrote. It reads no hooks.json."""

    def __init__(self, home, model):
        model.dialects["/antigravity/v1/chat/completions"] = chat_completions.dialect(_spell)
        server = fake_host.load(home.path / ".gemini" / "config" / "mcp_config.json")["mcpServers"]["axiowl"]
        saved = home.path / ".gemini" / "antigravity" / "conversations"
        command = [programs.locate(HARNESS), "-c", _SCRIPT, f"{model.url}/antigravity/v1", saved, json.dumps(server)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, env=home.env, cwd=home.project, text=True, **pipes)
        self.id = self.turn("hello")

    def turn(self, text):
        print(json.dumps(text), file=self._process.stdin, flush=True)
        conversation = self._process.stdout.readline().strip()
        assert conversation, "the harness ended"
        return conversation


class AntigravityApp(Vendor):
    provider = "antigravity"
    resumes = False
    largest_body = _LARGEST_BODY
    _app = None

    def __init__(self, home, model):
        super().__init__(home, model)
        fake_host.install(home, model, fake_antigravity, "antigravity", "agentapi")
        (home.path / ".gemini" / "antigravity").mkdir(parents=True, exist_ok=True)

    def open(self, title):
        if not self._app or not self._app.runs:
            self._app = fake_host.Program(self.home, "antigravity")
        return fake_host.FakeSession(self._app, title, owns_program=False)


class AntigravityCli(Vendor):
    provider = "antigravity_cli"
    wakes = False
    largest_body = _LARGEST_BODY

    def __init__(self, home, model):
        super().__init__(home, model)
        fake_host.install(home, model, fake_antigravity, "agy")

    def open(self, title):
        return fake_host.FakeSession(fake_host.Program(self.home, "agy"), title, owns_program=True)


VENDORS = [AntigravityApp, AntigravityCli]
