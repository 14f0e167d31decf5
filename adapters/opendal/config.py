"""`opendal.config`, unchanged."""

from opendal.config import *  # noqa: F403
