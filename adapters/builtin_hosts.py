"""Registers the built-in hosts, without importing any host library."""

from libre_plug.adapters.classifier import ClassifierHost
from libre_plug.adapters.iresnet import IResNetHost
from libre_plug.adapters.onnx_host import OnnxHost
from libre_plug.adapters.transformers import TransformersHost
from libre_plug.adapters.yolo.host import YoloHost
from libre_plug.conversion.host import register_host

# In ascending precedence. `ClassifierHost` accepts every model name, so it must be asked last.
for host_type in ClassifierHost, TransformersHost, IResNetHost, OnnxHost, YoloHost:
    register_host(host_type)
