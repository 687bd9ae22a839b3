"""Why a thread that nobody is watching should not be woken. Each check returns the reason for a hold, or nothing."""

from collections.abc import Mapping

from axiowl.providers import transcripts
from axiowl.providers.codex.threads import Thread
from axiowl.providers.rpc import Rpc
from axiowl.providers.transcripts import text_at, value_at

UNRESTRICTED = (
    "the thread is closed, and would run with no sandbox and no approvals. Open it with `codex resume`, or have the "
    "operator run `axiowl release` on this message or `axiowl config set wake_unrestricted true`"
)
_SIGN_IN = "the thread is closed, and Codex cannot sign in: {}. Open it with `codex resume`, or run `axiowl release`"


def was_unrestricted(rollout: str) -> bool:
    """From the transcript, since a resume alone may start work: earlier queued input, or an unfinished goal."""
    for record in transcripts.latest(rollout, b'"approval_policy"') if rollout else ():
        if settings := _settings_in(record):
            has_no_sandbox = text_at(settings, "permission_profile", "type") in ("disabled", "external")
            was_full_access = text_at(settings, "sandbox_policy", "type") == "danger-full-access"
            return text_at(settings, "approval_policy") == "never" and (has_no_sandbox or was_full_access)
    return False


def is_unrestricted(resumed: object) -> bool:
    """From the answer to `thread/resume`, which has the last word. A sandbox that we do not know counts as none."""
    is_sandboxed = text_at(resumed, "sandbox", "type") in ("readOnly", "workspaceWrite")
    return text_at(resumed, "approvalPolicy") == "never" and not is_sandboxed


async def sign_in_problem(rpc: Rpc, thread: Thread, environment: Mapping[str, str]) -> str:
    """For the private server, which has the broker's environment. Such a turn would record the message and fail."""
    config = await rpc.call("config/read", {"cwd": thread.folder})
    variable = text_at(config, "config", "model_providers", thread.model_provider, "env_key")
    if variable and not environment.get(variable):
        return _SIGN_IN.format(f"the broker was started without {variable}")
    if thread.model_provider == "openai":
        account = await rpc.call("account/read")
        if value_at(account, "requiresOpenaiAuth") and not value_at(account, "account"):
            return _SIGN_IN.format("it needs `codex login`")
    return ""


def _settings_in(record: object) -> object:
    if text_at(record, "type") == "turn_context":
        return value_at(record, "payload")
    return value_at(record, "payload", "thread_settings")
