# The public names. `__init__.py` reads this file, and imports each name when it is first used.

from . import testing as testing
from .api.builder import GraphBuilder as GraphBuilder
from .api.generator import generator as generator
from .api.graph import Graph as Graph
from .api.graph import load as load
from .api.model_stream import ModelStream as ModelStream
from .api.streamify import streamify as streamify
from .engine.engine import Engine as Engine
from .engine.feed import Feed as Feed
from .engine.pool import Pool as Pool
from .engine.stream import Stream as Stream
from .errors import HoplineError as HoplineError
from .errors import HoplineWarning as HoplineWarning
from .errors import NotStreamable as NotStreamable
from .errors import PoolFull as PoolFull
from .errors import RunError as RunError
from .events import Event as Event
from .events import events_in as events_in
from .graph.node import HostNode as HostNode
from .graph.node import Live as Live
from .graph.node import TensorNode as TensorNode
from .graph.spec import Spec as Spec
from .primitives import noise as noise
from .primitives import scan as scan
from .run.taps import Tap as Tap
from .runtime.generator import Generator as Generator
