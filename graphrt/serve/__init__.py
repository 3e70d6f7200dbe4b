"""An HTTP front that speaks the protocols of TEI, OpenAI and Cohere."""
