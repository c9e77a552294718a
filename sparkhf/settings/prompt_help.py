"""The help of the settings that are both options of the generation tasks and settings of training.

It has a module to itself because the tasks must load without pydantic, as they do on a bare GPU machine.
"""

TOOLS_HELP = "the functions that a chat model may call, as a list of JSON Schemas"
TEMPLATE_ARGUMENTS_HELP = 'variables for the chat template, as in "{enable_thinking: false}"'
SOURCE_LANGUAGE_HELP = "the language of the input, in the model's own code, such as deu_Latn for NLLB"
TARGET_LANGUAGE_HELP = "the language to translate into, in the model's own code"
TEMPLATE_HELP = 'the text or the prompt to read, with column names in braces, as in "{subject}: {body}"'
