"""The terminal programs that run for real, by the name of each one's command."""

from tests.rig.vendors.claude_code import ClaudeCode
from tests.rig.vendors.codex import Codex
from tests.rig.vendors.copilot import Copilot
from tests.rig.vendors.opencode import OpenCode

TERMINALS = {"codex": Codex, "claude": ClaudeCode, "opencode": OpenCode, "copilot": Copilot}
