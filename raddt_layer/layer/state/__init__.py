"""What a layer keeps beside its parameters, and how it stays right under the tools of torch and transformers."""
