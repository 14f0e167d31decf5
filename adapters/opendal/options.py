"""`opendal.options`, unchanged."""

from opendal.options import *  # noqa: F403
