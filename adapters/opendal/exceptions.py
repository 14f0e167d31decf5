"""`opendal.exceptions`, unchanged."""

from opendal.exceptions import *  # noqa: F403
