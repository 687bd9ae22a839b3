"""Adds the `puppet` provider to a broker started with this folder on PYTHONPATH: a module and a table row."""

import os
import sys

if "axiowl.broker" in sys.orig_argv or "broker" in sys.orig_argv:
    import axiowl.providers
    from axiowl.providers.table import PROVIDERS, Provider

    axiowl.providers.__path__.append(os.path.dirname(__file__))
    PROVIDERS["puppet"] = Provider("puppet_edge:PuppetEdge", "puppet")
