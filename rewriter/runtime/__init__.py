"""What rewritten code calls, as `rt`. It needs torch alone, and in eager mode each helper is plain Python.

Packages and diffs carry a copy in one file, so top-level names are unique across these modules.
"""

from rewriter.runtime.branches import both as both
from rewriter.runtime.branches import cond as cond
from rewriter.runtime.branches import draw as draw
from rewriter.runtime.branches import drop as drop
from rewriter.runtime.branches import either as either
from rewriter.runtime.branches import when as when
from rewriter.runtime.branches import where as where
from rewriter.runtime.buffers import pin_buffers as pin_buffers
from rewriter.runtime.checks import holds as holds
from rewriter.runtime.checks import rejects as rejects
from rewriter.runtime.checks import traced_check as traced_check
from rewriter.runtime.loops import while_loop as while_loop
from rewriter.runtime.predicates import contains as contains
from rewriter.runtime.predicates import negate as negate
from rewriter.runtime.predicates import opposite as opposite
from rewriter.runtime.predicates import truth as truth
from rewriter.runtime.selection import attention_mask as attention_mask
from rewriter.runtime.selection import gated as gated
from rewriter.runtime.selection import is_none as is_none
from rewriter.runtime.selection import is_some as is_some
from rewriter.runtime.selection import select as select
from rewriter.runtime.selection import unwrapped as unwrapped
from rewriter.runtime.staging.indexing import sized as sized
from rewriter.runtime.staging.iteration import appended as appended
from rewriter.runtime.staging.iteration import collect as collect
from rewriter.runtime.staging.iteration import members as members
from rewriter.runtime.staging.iteration import steps as steps
from rewriter.runtime.staging.staged import invert as invert
from rewriter.runtime.staging.staged import plain as plain
from rewriter.runtime.staging.staged import returned as returned
from rewriter.runtime.staging.staged import sparse as sparse
from rewriter.runtime.staging.staged import staged as staged
from rewriter.runtime.staging.staged import view as view
from rewriter.runtime.state import carry_state as carry_state
from rewriter.runtime.state import commit as commit
from rewriter.runtime.state import is_unset as is_unset
from rewriter.runtime.state import snapshot as snapshot
from rewriter.runtime.state import stateful as stateful
from rewriter.runtime.structure import UNBOUND as UNBOUND
from rewriter.runtime.structure import Untraceable as Untraceable
from rewriter.runtime.tracers import is_tracing as is_tracing
from rewriter.runtime.tracers import under_jax as under_jax
