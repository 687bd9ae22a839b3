"""The error that users see, and the exit status of each code. Imports nothing: the light processes use it."""

BAD_INPUT, NO_ROUTE, NOT_DELIVERED, TIMED_OUT, TRY_LATER = 2, 3, 4, 5, 6

_CODES = {
    BAD_INPUT: "empty_target empty_body body_too_large bad_encoding key_conflict bad_request bad_file name_taken "
    "message_not_found wrong_state not_a_mailbox frame_too_large bad_frame wrong_node",
    NO_ROUTE: "target_not_found target_ambiguous target_not_sendable sender_unresolved unknown_provider "
    "remote_disabled unsupported node_not_found node_disabled not_exposed",
    NOT_DELIVERED: "delivery_failed provider_failed node_unreachable host_key_unknown host_key_changed login_failed "
    "remote_program_missing unexpected_output no_jetstream tls_failed not_permitted",
    TIMED_OUT: "timeout",
    TRY_LATER: "queue_full storage_full too_many_connections",
}
_EXIT_STATUS = {code: status for status, codes in _CODES.items() for code in codes.split()}


class AxiOwlError(Exception):
    """A refusal or fault: a stable `code`, what happened (`message`) and what to do next (`hint`)."""

    def __init__(self, code: str, message: str, hint: str = "", **details: object) -> None:
        super().__init__(code, message, hint)
        self.code, self.message, self.hint, self.details = code, message, hint, details

    def __str__(self) -> str:
        return f"{self.code}: {self.message}" + (f" {self.hint}" if self.hint else "")

    @property
    def exit_status(self) -> int:
        """The command line's exit status; 1 for a broker that cannot be reached and for our own faults."""
        return _EXIT_STATUS.get(self.code, 1)

    def as_json(self) -> dict[str, object]:
        return {"code": self.code, "message": self.message, "hint": self.hint, **self.details}
