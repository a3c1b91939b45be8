from .api.auditing import audit as audit
from .api.checking import check as check
from .api.scoring import score as score
from .api.trained_models import export as export
from .api.trained_models import finetune as finetune
from .api.trained_models import predict as predict
from .api.training import train as train
from .data.errors import InputError as InputError
from .inference.predictor import Predictor as Predictor

__version__: str
