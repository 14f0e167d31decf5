"""`opendal.services`, unchanged."""

from opendal.services import *  # noqa: F403
