// Turns a chat into the texts that teach it.
//
// Two rules hold for every chat, or it is refused: each message, tool and variable reaches the model, and all
// that the assistant wrote is learned, up to a token that stops generation.
#pragma once

#include <vector>

#include "text/chat/chat_format.h"

namespace braise {

struct ChatRow {
  MarkedText text;
  std::vector<ByteRange> answers;  // What is learned, in order.
  bool thinks = false;             // The chat's reasoning turned the template's switches on.
};

// The template's rendering of the whole chat, if that keeps to the rules. Otherwise each answer follows the
// prompt that it would have at inference, and answers share a row as far as those prompts allow.
std::vector<ChatRow> chat_rows(const ChatFormat& format, const Chat& chat);

}  // namespace braise
