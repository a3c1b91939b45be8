from .api.checking import check as check
from .api.scoring import score as score
from .api.training import train as train
from .data.errors import InputError as InputError
from .inference.predictor import Predictor as Predictor

__version__: str
