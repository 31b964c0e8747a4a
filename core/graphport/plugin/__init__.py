from graphport._errors import GraphportError, RequestError, UnavailableError, brief
from graphport._progress import note, track
from graphport._text import read_json, read_text
from graphport.plugin._options import Options, Request, option
