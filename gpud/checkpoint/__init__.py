"""config.json and safetensors headers in; a model description and each expert's byte ranges out."""
