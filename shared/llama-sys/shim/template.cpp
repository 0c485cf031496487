#include "template.h"

#include <cstdlib>
#include <cstring>

#include "chat.h"
#include "error.hpp"
#include "json-schema-to-grammar.h"

struct sublet_template {
    common_chat_templates_ptr templates;
};

struct sublet_parser {
    common_chat_parser_params params;
};

namespace {

template <typename Body>
char * to_json(Body && body) {
    return sublet::guard(static_cast<char *>(nullptr), [&] { return strdup(common_json(body()).dump().c_str()); });
}

common_chat_templates_inputs read_inputs(const common_json & from) {
    const auto flag = [&](const char * key) { return from.at(key).get<bool>(); };
    common_chat_templates_inputs inputs;
    inputs.messages = common_chat_msgs_parse_oaicompat(from.at("messages"));
    for (const auto & tool : from.at("tools")) {
        inputs.tools.push_back({tool.at("name").get<std::string>(), tool.at("description").get<std::string>(),
                                tool.at("parameters").dump()});
    }
    for (const auto & variable : from.at("variables").items()) {
        inputs.chat_template_kwargs[variable.key()] = variable.value().dump();
    }
    inputs.tool_choice = common_chat_tool_choice_parse_oaicompat(from.at("tool_choice").get<std::string>());
    inputs.json_schema = from.at("schema").is_null() ? "" : from.at("schema").dump();
    inputs.use_jinja = flag("jinja");
    inputs.parallel_tool_calls = flag("parallel_tool_calls");
    inputs.add_generation_prompt = flag("add_generation_prompt");
    inputs.continue_final_message =
        flag("continue_final_message") ? COMMON_CHAT_CONTINUATION_AUTO : COMMON_CHAT_CONTINUATION_NONE;
    inputs.enable_thinking = flag("enable_thinking");
    inputs.reasoning_format = flag("separate_reasoning") ? COMMON_REASONING_FORMAT_DEEPSEEK : COMMON_REASONING_FORMAT_NONE;
    return inputs;
}

common_json write_params(const common_chat_params & params) {
    std::vector<std::string> words, patterns;
    for (const auto & trigger : params.grammar_triggers) {
        if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN) {
            patterns.push_back(trigger.value);
        } else if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN_FULL) {
            patterns.push_back("^(?:" + trigger.value + ")$");
        } else {
            words.push_back(trigger.value);
        }
    }
    return common_json::object({
        {"prompt", params.prompt},
        {"generation_prompt", params.generation_prompt},
        {"grammar", params.grammar},
        {"grammar_lazy", params.grammar_lazy},
        {"trigger_words", words},
        {"trigger_patterns", patterns},
        {"supports_thinking", params.supports_thinking},
        {"thinking_start", params.thinking_start_tag},
        {"thinking_ends", params.thinking_end_tags},
        {"preserved_tokens", params.preserved_tokens},
        {"stops", params.additional_stops},
        {"format", params.format},
        {"parser", params.parser},
    });
}

}  // namespace

sublet_template * sublet_template_new(const void * model, const char * source) {
    return sublet::guard(static_cast<sublet_template *>(nullptr), [&] {
        return new sublet_template{common_chat_templates_init(static_cast<const llama_model *>(model), source)};
    });
}

void sublet_template_free(sublet_template * chat) {
    delete chat;
}

char * sublet_template_describe(const sublet_template * chat) {
    return to_json([&] {
        return common_json::object({
            {"source", common_chat_templates_source(chat->templates.get())},
            {"capabilities", common_chat_templates_get_caps(chat->templates.get())},
        });
    });
}

char * sublet_template_apply(const sublet_template * chat, const char * inputs) {
    return to_json([&] {
        return write_params(common_chat_templates_apply(chat->templates.get(), read_inputs(common_json::parse(inputs))));
    });
}

sublet_parser * sublet_parser_new(int format, const char * parser, const char * generation_prompt, size_t length) {
    return sublet::guard(static_cast<sublet_parser *>(nullptr), [&] {
        common_chat_parser_params params;
        params.format = static_cast<common_chat_format>(format);
        params.generation_prompt.assign(generation_prompt, length);
        params.parser.load(parser);
        return new sublet_parser{std::move(params)};
    });
}

void sublet_parser_free(sublet_parser * parser) {
    delete parser;
}

char * sublet_parser_parse(const sublet_parser * parser, const char * text, size_t length, bool partial) {
    return to_json([&] {
        const auto message = common_chat_parse(std::string(text, length), partial, parser->params);
        auto calls = common_json::array();
        for (const auto & call : message.tool_calls) {
            calls.push_back(common_json::object({{"id", call.id}, {"name", call.name}, {"arguments", call.arguments}}));
        }
        return common_json::object(
            {{"reasoning", message.reasoning_content}, {"content", message.content}, {"calls", calls}});
    });
}

char * sublet_schema_grammar(const char * schema) {
    return to_json([&] { return json_schema_to_grammar(common_json::parse(schema), true); });
}

void sublet_json_free(char * json) {
    free(json);
}
