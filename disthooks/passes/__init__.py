"""The built-in passes. They decide only from collectives and the dependencies between them."""

from disthooks.passes.bucket import Bucket
from disthooks.passes.chunk import Chunk
from disthooks.passes.compress import Compress
from disthooks.passes.merge import Merge
from disthooks.passes.overlap import Overlap
from disthooks.passes.same_host import SameHost
from disthooks.passes.sequence_parallel import SequenceParallel

__all__ = ["Bucket", "Chunk", "Compress", "Merge", "Overlap", "SameHost", "SequenceParallel"]
