"""The values of `given` sites: their examples, how rows vary them, and what a model keeps."""

from foerster_async.compiler.design.rows import Given, shuffled
from foerster_async.compiler.design.summary import DesignSummary

__all__ = ["DesignSummary", "Given", "shuffled"]
