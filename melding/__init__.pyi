from . import fitters as fitters
from . import pooling as pooling
from .errors import SpecificationError as SpecificationError
from .errors import UnreliableResult as UnreliableResult
from .files import read_draws as read_draws
from .meld import Meld as Meld
from .results import summary as summary
from .submodel import Submodel as Submodel
