#include "text/jinja/syntax.h"

#include <charconv>
#include <initializer_list>

#include "base/error.h"
#include "base/strings.h"
#include "text/unicode.h"

namespace braise::jinja {
namespace {

constexpr int kMaxHeight = 3 * kMaxDepth;  // A sum of many terms is tall without being nested.

using Words = std::initializer_list<std::string_view>;

struct Token {
  enum class Type { kData, kWord, kSymbol, kLiteral, kEnd } type;
  size_t offset;
  std::string_view spelling;  // The delimiters of tags are symbols.
  Value value;
};

bool is_digit(char32_t letter) {
  return letter >= '0' && letter <= '9';
}
bool is_word_letter(char32_t letter) {
  return letter == '_' || (letter < 0x80 && std::isalnum(letter) != 0);
}

// Cuts the source into tokens, and trims white space as trim_blocks and lstrip_blocks do. On a mistake,
// `blame` is its offset.
class Lexer {
 public:
  Lexer(std::string_view source, size_t& blame) : source_(source), at_(blame) {}

  std::vector<Token> run() {
    while (at_ < source_.size()) {
      size_t tag = source_.find('{', at_);
      while (tag != std::string_view::npos && !is_one_of(tag + 1, "{%#")) tag = source_.find('{', tag + 1);
      data(std::min(tag, source_.size()));
      if (at_ < source_.size()) is_one_of(at_ + 1, "#") ? comment() : inside_tag();
    }
    tokens_.push_back({Token::Type::kEnd, at_, "the end of the template"});
    return std::move(tokens_);
  }

 private:
  bool is_one_of(size_t at, std::string_view letters) const {
    return at < source_.size() && letters.find(source_[at]) != std::string_view::npos;
  }

  void data(size_t tag) {
    std::string_view bytes = source_.substr(at_, tag - at_);
    const size_t trimmed = skip_backward(bytes, bytes.size(), is_python_space);
    if (is_one_of(tag + 2, "-")) {
      bytes = bytes.substr(0, trimmed);
    } else if (is_one_of(tag + 1, "%#") && !is_one_of(tag + 2, "+")) {
      const size_t line = bytes.rfind('\n') + 1;
      if (trimmed <= line && (line > 0 || at_ == 0 || source_[at_ - 1] == '\n'))
        bytes = bytes.substr(0, line);
    }
    if (!bytes.empty()) tokens_.push_back({Token::Type::kData, at_, "text", text(bytes)});
    at_ = tag;
  }

  // Moves past the two-letter delimiter at `end`, and the white space that it takes along.
  void close(size_t end, char sign, bool trims_newline) {
    at_ = end + 2;
    if (sign == '-') at_ = skip_forward(source_, at_, is_python_space);
    if (sign != '-' && sign != '+' && trims_newline && is_one_of(at_, "\n")) ++at_;
  }

  void comment() {
    const size_t start = at_ + (is_one_of(at_ + 2, "+-") ? 3 : 2);
    const size_t end = source_.find("#}", start);
    if (end == std::string_view::npos) refuse("this comment is never closed");
    close(end, end > start ? source_[end - 1] : ' ', true);
  }

  void inside_tag() {
    const size_t start = at_;
    const std::string_view closer = is_one_of(at_ + 1, "%") ? "%}" : "}}";
    take(Token::Type::kSymbol, 2);
    if (is_one_of(at_, "+-")) ++at_;
    for (int brackets = 0; (at_ = skip_forward(source_, at_, is_python_space)) < source_.size();) {
      const size_t end = at_ + (is_one_of(at_, closer == "%}" ? "+-" : "-") ? 1 : 0);
      if (brackets <= 0 && source_.substr(end, 2) == closer) {
        tokens_.push_back({Token::Type::kSymbol, at_, closer});
        close(end, source_[at_], closer == "%}");
        return;
      }
      brackets += is_one_of(at_, "([{") ? 1 : is_one_of(at_, ")]}") ? -1 : 0;
      token();
    }
    at_ = start;
    refuse("this tag is never closed");
  }

  void take(Token::Type type, size_t length, Value value = {}) {
    tokens_.push_back({type, at_, source_.substr(at_, length), std::move(value)});
    at_ += length;
  }

  void token() {
    if (is_one_of(at_, "'\"")) return string();
    if (is_digit(source_[at_])) return number();
    if (const size_t end = skip_forward(source_, at_, is_word_letter); end > at_) {
      return take(Token::Type::kWord, end - at_);
    }
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (source_.substr(at_, 2) == pair) return take(Token::Type::kSymbol, 2);
    }
    take(Token::Type::kSymbol, character_length(source_[at_]));
  }

  void number() {
    constexpr std::string_view kDigits = "0123456789";
    const char* const start = &source_[at_];
    const size_t end = skip_forward(source_, at_, is_digit);
    const bool fraction = is_one_of(end, ".") && is_one_of(end + 1, kDigits) && source_[at_ - 1] != '.';
    Value value = fraction || is_one_of(end, "eE") ? real(0) : integer(0);
    const auto [last, error] = value.is_whole() ? std::from_chars(start, source_.end(), value.integer)
                                                : std::from_chars(start, source_.end(), value.real);
    if (error != std::errc()) refuse("this number is too large");
    take(Token::Type::kLiteral, last - start, value);
  }

  void string() {
    std::string bytes;
    size_t end = at_ + 1;
    for (; end < source_.size() && source_[end] != source_[at_]; ++end) {
      if (source_[end] == '\\' && end + 1 < source_.size()) {
        end = escape(end + 1, bytes);
      } else {
        bytes += source_[end];
      }
    }
    if (end >= source_.size()) refuse("this string is never closed");
    take(Token::Type::kLiteral, end + 1 - at_, text(bytes));
  }

  // `at` follows a backslash. Returns the escape's last offset.
  size_t escape(size_t at, std::string& bytes) const {
    constexpr std::string_view kLetters = "abfnrtv\\'\"";
    constexpr std::string_view kMeanings = "\a\b\f\n\r\t\v\\'\"";
    const char letter = source_[at];
    if (letter == 'N') refuse("the escape \\N is not supported");
    if (is_one_of(at, "xuU01234567")) {
      const bool octal = is_digit(letter);
      const size_t width = octal ? 3 : letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
      const std::string_view digits = source_.substr(octal ? at : at + 1, width);
      uint32_t code = 0;
      const char* last = std::from_chars(digits.begin(), digits.end(), code, octal ? 8 : 16).ptr;
      if ((!octal && last != digits.end()) || code > 0x10ffff || code >> 11 == 0x1b) {
        refuse("this string has an escape that is no character");
      }
      append_utf8(bytes, code);
      return last - source_.begin() - 1;
    }
    if (is_one_of(at, kLetters)) {
      bytes += kMeanings[kLetters.find(letter)];
    } else if (letter != '\n') {
      bytes += {'\\', letter};
    }
    return at;
  }

  std::string_view source_;
  size_t& at_;
  std::vector<Token> tokens_;
};

// Recursive descent, with Jinja's precedence.
class Parser {
 public:
  Parser(std::vector<Token> tokens, size_t& blame) : tokens_(std::move(tokens)), blame_(blame) { blame_ = 0; }

  Node run() { return block({}); }

 private:
  class Nesting {
   public:
    explicit Nesting(int& depth) : depth_(depth) {
      if (++depth_ > kMaxDepth)
        refuse("the template is nested deeper than the limit of {} levels", kMaxDepth);
    }
    ~Nesting() { --depth_; }

   private:
    int& depth_;
  };

  const Token& peek(size_t ahead = 0) const { return tokens_[std::min(at_ + ahead, tokens_.size() - 1)]; }
  bool at(std::string_view spelling, size_t ahead = 0) const { return peek(ahead).spelling == spelling; }
  bool at_any(Words words, size_t ahead = 0) const {
    return std::ranges::find(words, peek(ahead).spelling) != words.end();
  }

  const Token& advance() {
    const Token& token = peek();
    ++at_;
    blame_ = peek().offset;
    return token;
  }

  bool accept(std::string_view spelling) {
    if (!at(spelling)) return false;
    advance();
    return true;
  }

  void expect(std::string_view spelling) {
    if (!accept(spelling)) refuse("expected `{}`, but found `{:.40}`", spelling, peek().spelling);
  }

  // A node that starts at the next token.
  Node start(Form form, std::string_view name = "") const { return {form, peek().offset, std::string(name)}; }

  Node named(Form form) {
    if (peek().type != Token::Type::kWord) refuse("expected a name, but found `{:.40}`", peek().spelling);
    Node node = start(form, peek().spelling);
    advance();
    return node;
  }

  Node literal(Value value) const { return {Form::kLiteral, peek().offset, "", std::move(value)}; }

  static void adopt(Node& parent, Node child) {
    parent.height = std::max(parent.height, child.height + 1);
    if (parent.height > kMaxHeight) refuse("an expression has more than the limit of {} levels", kMaxHeight);
    parent.children.push_back(std::move(child));
  }

  // Puts `parent` in the place of `node`, which becomes its first child.
  static void wrap(Node& node, Node parent) {
    adopt(parent, std::move(node));
    node = std::move(parent);
  }

  // Statements, up to a tag that starts with one of `ends`. That word is the next token afterwards.
  Node block(Words ends) {
    const Nesting nesting(depth_);
    Node node = start(Form::kBlock);
    while (peek().type != Token::Type::kEnd) {
      if (accept("{%")) {
        if (at_any(ends)) return node;
        adopt(node, statement());
        expect("%}");
        continue;
      }
      Node output = start(Form::kPrint);
      const bool is_data = !accept("{{");
      adopt(output, is_data ? literal(advance().value) : tuple(&Parser::expression));
      if (!is_data) expect("}}");
      adopt(node, std::move(output));
    }
    if (ends.size() > 0) refuse("the template ends before its `{}`", *ends.begin());
    return node;
  }

  // The body of a statement that `break` cannot leave.
  Node closed_body(std::string_view end) {
    expect("%}");
    const bool in_loop = std::exchange(in_loop_, false);
    Node body = block({end});
    in_loop_ = in_loop;
    advance();
    return body;
  }

  Node statement() {
    Node node = start(Form::kBlock);
    if (accept("if")) {
      if_statement(node);
    } else if (accept("for")) {
      for_statement(node);
    } else if (accept("set")) {
      set_statement(node);
    } else if (accept("macro")) {
      node = named(Form::kMacro);
      expect("(");
      arguments(node);
      for (const Node& parameter : node.children) {
        if (parameter.form != Form::kName && parameter.form != Form::kKeyword)
          refuse("a parameter must be a name");
      }
      adopt(node, closed_body("endmacro"));
    } else if (accept("generation")) {
      node.form = Form::kGeneration;
      adopt(node, closed_body("endgeneration"));
    } else if (in_loop_ && at_any({"break", "continue"})) {
      node.form = advance().spelling == "break" ? Form::kBreak : Form::kContinue;
    } else if (peek().spelling.starts_with("end") || at_any({"else", "elif", "break", "continue"})) {
      refuse("`{:.40}` does not belong here", peek().spelling);
    } else {
      refuse("the tag `{:.40}` is not supported", peek().spelling);
    }
    return node;
  }

  void if_statement(Node& node) {
    node.form = Form::kIf;
    do {
      adopt(node, tuple(&Parser::disjunction));
      expect("%}");
      adopt(node, block({"endif", "elif", "else"}));
    } while (accept("elif"));
    if (accept("else")) {
      expect("%}");
      adopt(node, block({"endif"}));
    }
    advance();
  }

  void for_statement(Node& node) {
    node.form = Form::kFor;
    adopt(node, tuple(&Parser::target));
    expect("in");
    adopt(node, tuple(&Parser::disjunction));
    adopt(node, accept("if") ? expression() : literal(boolean(true)));
    if (at("recursive")) refuse("a recursive loop is not supported");
    expect("%}");
    const bool in_loop = std::exchange(in_loop_, true);
    adopt(node, block({"endfor", "else"}));
    in_loop_ = in_loop;
    if (accept("else")) {
      adopt(node, closed_body("endfor"));
    } else {
      adopt(node, start(Form::kBlock));
      advance();
    }
  }

  void set_statement(Node& node) {
    node.form = Form::kSet;
    Node variable = tuple(&Parser::target);
    if (variable.form == Form::kName && accept(".")) wrap(variable, named(Form::kAttribute));
    adopt(node, std::move(variable));
    adopt(node, accept("=") ? tuple(&Parser::expression) : closed_body("endset"));
  }

  Node target() {
    const Nesting nesting(depth_);
    if (!accept("(")) return named(Form::kName);
    Node node = tuple(&Parser::target);
    expect(")");
    return node;
  }

  // One element, or several with commas.
  Node tuple(Node (Parser::*element)()) {
    Node node = (this->*element)();
    if (!at(",")) return node;
    wrap(node, start(Form::kTuple));
    while (accept(",") && !at_any({")", "%}", "}}"})) adopt(node, (this->*element)());
    return node;
  }

  Node expression() {
    const Nesting nesting(depth_);
    Node node = disjunction();
    while (accept("if")) {
      wrap(node, start(Form::kConditional));
      adopt(node, disjunction());
      adopt(node, accept("else") ? expression() : literal({}));
    }
    return node;
  }

  Node chain(Form form, Words operators, Node (Parser::*operand)()) {
    Node node = (this->*operand)();
    while (at_any(operators)) {
      wrap(node, start(form, peek().spelling));
      advance();
      adopt(node, (this->*operand)());
    }
    return node;
  }

  Node disjunction() { return chain(Form::kOr, {"or"}, &Parser::conjunction); }
  Node conjunction() { return chain(Form::kAnd, {"and"}, &Parser::negation); }
  Node sum() { return chain(Form::kOperator, {"+", "-"}, &Parser::concatenation); }
  Node concatenation() { return chain(Form::kOperator, {"~"}, &Parser::product); }
  Node product() { return chain(Form::kOperator, {"*", "/", "//", "%"}, &Parser::power); }
  Node power() { return chain(Form::kOperator, {"**"}, &Parser::filtered); }

  Node negation() {
    if (!accept("not")) return comparison();
    const Nesting nesting(depth_);
    Node node = negation();
    wrap(node, start(Form::kNot));
    return node;
  }

  bool at_comparison() const {
    return at_any({"==", "!=", "<", "<=", ">", ">=", "in"}) || (at("not") && at("in", 1));
  }

  Node comparison() {
    Node node = sum();
    if (!at_comparison()) return node;
    const bool negated = accept("not");
    wrap(node, start(Form::kOperator, peek().spelling));
    advance();
    adopt(node, sum());
    if (at_comparison()) refuse("a chain of comparisons is not supported; join them with `and`");
    if (negated) wrap(node, start(Form::kNot));
    return node;
  }

  Node filtered() {
    Node node = signed_term();
    while (at_any({"|", "is"})) {
      const bool is_test = advance().spelling == "is";
      const bool negated = is_test && accept("not");
      wrap(node, named(is_test ? Form::kTest : Form::kFilter));
      const bool has_operand = peek().type == Token::Type::kWord || peek().type == Token::Type::kLiteral;
      if (accept("(")) {
        arguments(node);
      } else if (is_test && (has_operand || at_any({"[", "{"})) && !at_any({"else", "or", "and"})) {
        adopt(node, term());
      }
      if (negated) wrap(node, start(Form::kNot));
    }
    return node;
  }

  Node signed_term() {
    if (!at_any({"-", "+"})) return term();
    const Nesting nesting(depth_);
    Node node = literal(integer(0));
    wrap(node, start(Form::kOperator, peek().spelling));
    advance();
    adopt(node, signed_term());
    return node;
  }

  Node term() {
    Node node = primary();
    while (at_any({".", "[", "("})) {
      if (accept("[")) {
        subscript(node);
      } else if (at("(")) {
        if (node.form != Form::kName && node.form != Form::kAttribute)
          refuse("this kind of call is not supported");
        node.form = node.form == Form::kName ? Form::kCall : Form::kMethod;
        advance();
        arguments(node);
      } else if (advance(); peek().value.is_whole()) {
        wrap(node, start(Form::kIndex));
        adopt(node, literal(advance().value));
      } else {
        wrap(node, named(Form::kAttribute));
      }
    }
    return node;
  }

  void subscript(Node& node) {
    wrap(node, start(Form::kIndex));
    adopt(node, at(":") ? literal(none()) : expression());
    if (at(":")) {
      node.form = Form::kSlice;
      for (int part = 0; part < 2; ++part) {
        adopt(node, accept(":") && !at_any({":", "]"}) ? expression() : literal(none()));
      }
    }
    expect("]");
  }

  // Up to and with the closing parenthesis.
  void arguments(Node& call) {
    while (!at(")")) {
      if (peek().type == Token::Type::kWord && at("=", 1)) {
        Node keyword = named(Form::kKeyword);
        advance();
        adopt(keyword, expression());
        adopt(call, std::move(keyword));
      } else {
        adopt(call, expression());
      }
      if (!accept(",")) break;
    }
    expect(")");
  }

  Node primary() {
    if (peek().type == Token::Type::kLiteral) {
      Node node = literal({});
      node.value = advance().value;
      while (node.value.is_text() && peek().value.is_text()) {
        node.value = text(node.value.text->bytes + advance().value.text->bytes);
      }
      return node;
    }
    if (at_any({"true", "True", "false", "False", "none", "None"})) {
      Node node = literal(at_any({"none", "None"}) ? none() : boolean(at_any({"true", "True"})));
      advance();
      return node;
    }
    if (peek().type == Token::Type::kWord) return named(Form::kName);
    if (accept("(")) {
      Node node = at(")") ? start(Form::kTuple) : tuple(&Parser::expression);
      expect(")");
      return node;
    }
    if (!at_any({"[", "{"})) refuse("expected a value, but found `{:.40}`", peek().spelling);
    Node node = start(at("[") ? Form::kList : Form::kDict);
    const std::string_view closer = advance().spelling == "[" ? "]" : "}";
    while (!at(closer)) {
      adopt(node, expression());
      if (node.form == Form::kDict) {
        expect(":");
        adopt(node, expression());
      }
      if (!accept(",")) break;
    }
    expect(closer);
    return node;
  }

  std::vector<Token> tokens_;
  size_t& blame_;
  size_t at_ = 0;
  int depth_ = 0;
  bool in_loop_ = false;
};

}  // namespace

bool is_python_space(char32_t character) {
  return is_space(character) || (character >= 0x1c && character <= 0x1f);
}

std::string position(std::string_view source, std::string_view origin, size_t offset) {
  const std::string_view before = source.substr(0, offset);
  const std::string_view line = before.substr(before.rfind('\n') + 1);
  return fmt::format("{}:{}:{}", origin, 1 + std::ranges::count(before, '\n'),
                     1 + std::ranges::count_if(line, [](char byte) { return (byte & 0xc0) != 0x80; }));
}

Node parse(std::string_view source, std::string_view origin) {
  if (source.size() > kMaxTemplateBytes) {
    refuse("{}: the template is longer than the limit of {} MiB", origin, kMaxTemplateBytes >> 20);
  }
  if (source.ends_with('\n')) source.remove_suffix(1);  // As Jinja does.
  work_allowance() = 4 * kMaxTemplateBytes;
  size_t blame = 0;
  try {
    std::vector<Token> tokens = Lexer(source, blame).run();
    return Parser(std::move(tokens), blame).run();
  } catch (const InputError& error) {
    refuse("{}: {}", position(source, origin, blame), error.what());
  }
}

}  // namespace braise::jinja
