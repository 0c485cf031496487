// llama.cpp's chat templates and the parsers of their replies. Structures travel as JSON.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sublet_template sublet_template;
typedef struct sublet_parser sublet_parser;

// The templates of a llama_model, or `source` if that is not empty. Every call here returns null on failure.
sublet_template * sublet_template_new(const void * model, const char * source);
void sublet_template_free(sublet_template * chat);
char * sublet_template_describe(const sublet_template * chat);
char * sublet_template_apply(const sublet_template * chat, const char * inputs);

// From the `format`, `parser` and `generation_prompt` that `sublet_template_apply` gave.
sublet_parser * sublet_parser_new(int format, const char * parser, const char * generation_prompt, size_t length);
void sublet_parser_free(sublet_parser * parser);
char * sublet_parser_parse(const sublet_parser * parser, const char * text, size_t length, bool partial);

// The GBNF of a JSON schema, as a JSON string.
char * sublet_schema_grammar(const char * schema);

// Frees any text that the calls above returned.
void sublet_json_free(char * json);

#ifdef __cplusplus
}
#endif
