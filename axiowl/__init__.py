"""AxiOwl: send a message to any AI coding session by name, durably, and get the reply.

Every `axiowl` command imports this module, so the client is loaded only when one of its names is used.
"""

__version__ = "0.2.0"
__all__ = ["AgentInfo", "Answer", "AsyncClient", "AxiOwlError", "Client", "Created", "Mail", "Receipt"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from axiowl.client.api import AgentInfo, Answer, AsyncClient, AxiOwlError, Client, Created, Mail, Receipt
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'axiowl' has no attribute {name!r}")
        from axiowl.client import api

        return getattr(api, name)
