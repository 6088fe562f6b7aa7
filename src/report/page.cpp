// The page's style sheet, tables and charts. All text from runs is escaped.
#include "report/page.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/strings.h"
#include "hydra/yaml.h"
#include "report/chart.h"
#include "runs/run_folder.h"

namespace braise {
namespace {

constexpr size_t kLargestRecipeBytes = 16 << 20;

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="braise report">
)";

// The colours are Okabe and Ito's, which most people with a colour deficiency can tell apart.
constexpr std::string_view kStyle = R"(<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --faint: #8884 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1100px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.1rem; margin: 1.6rem 0 .4rem }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem 1.2rem .3rem 0; text-align: left; vertical-align: top; border-bottom: 1px solid var(--faint) }
td { white-space: pre-wrap; overflow-wrap: anywhere } .figures td + td, .figures th + th { text-align: right }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)); gap: 0 2rem }
text { font-size: 11px; fill: currentColor; opacity: .75 } .grid { stroke: var(--faint) }
polyline { fill: none; stroke: currentColor; stroke-width: 1.5; stroke-linejoin: round } circle { fill: currentColor }
.faint { stroke-width: 1; opacity: .25 } .mean { stroke-width: 2 } .note { font-size: .85rem; opacity: .75 }
.legend { position: sticky; top: 0; z-index: 1; max-height: 20vh; overflow-y: auto; margin: 1rem 0 0; padding: .4rem 0; background: Canvas }
.legend span { margin-right: 1.2rem } .legend span, .figures td, .restarts th, .restarts td:first-child { white-space: nowrap }
g:hover polyline { stroke-width: 3 } .restart { stroke: currentColor; stroke-dasharray: 3 3 }
.exported { fill: none; stroke: currentColor; stroke-width: 1.5 } .samples td { width: 25% }
.log, #log:checked ~ .charts .linear { display: none } #log:checked ~ .charts .log { display: block }
i { display: inline-block; width: .8em; height: .8em; margin-right: .4em; background: currentColor }
.run0 { color: #0072b2 } .run1 { color: #d55e00 } .run2 { color: #009e73 } .run3 { color: #cc79a7 }
.run4 { color: #e69f00 } .run5 { color: #56b4e9 } .run6 { color: #888 } .run7 { color: #b8a900 }
</style>
)";

constexpr Chart kLossByTokens{
    .title = "Loss by tokens", .from_zero = false, .noisy = true, .across = "tokens"};
// By field of the metrics.
constexpr std::pair<const char*, Chart> kCharts[] = {
    {"loss", {.title = "Loss", .from_zero = false, .noisy = true}},
    {"val_loss", {.title = "Validation loss", .from_zero = false}},
    {"reward", {.title = "Reward", .noisy = true}},
    {"val_reward", {.title = "Validation reward"}},
    {"margin", {.title = "Margin of the chosen answer", .noisy = true}},
    {"accuracy", {.title = "Preference accuracy", .noisy = true}},
    {"val_accuracy", {.title = "Validation accuracy"}},
    {"kl", {.title = "KL from the reference", .noisy = true}},
    {"entropy", {.title = "Entropy", .noisy = true}},
    {"answer_length", {.title = "Tokens in an answer", .noisy = true}},
    {"equal_groups", {.title = "Share of groups with equal rewards", .noisy = true}},
    {"lr", {.title = "Learning rate"}},
    {"grad_norm", {.title = "Gradient norm", .noisy = true}},
    {"tokens_per_second", {.title = "Tokens a second", .noisy = true}},
    {"peak_memory_bytes", {.title = "Peak memory of the fullest rank, GB", .unit = 1e9}}};

using Row = std::vector<std::string>;  // of HTML

std::string table(const Row& titles, const std::vector<Row>& rows, const char* style = "") {
  std::string html = fmt::format("<div class=\"scroll\"><table class=\"{}\"><tr><th>{}</th></tr>\n", style,
                                 fmt::join(titles, "</th><th>"));
  for (const Row& row : rows) html += fmt::format("<tr><td>{}</td></tr>\n", fmt::join(row, "</td><td>"));
  return html + "</table></div>\n";
}

std::string coloured_name(const std::vector<History>& runs, size_t index) {
  return fmt::format("<i class=\"{}\"></i>{}", colour_class(index), escape_html(runs[index].name));
}

std::string summary_table(const std::vector<History>& runs) {
  std::vector<Row> rows;
  for (size_t index = 0; index < runs.size(); ++index) {
    const Json summary = run_summary(runs[index]);
    Row& row = rows.emplace_back(Row{coloured_name(runs, index)});
    const auto add = [&](const char* key, const std::function<std::string(double)>& show) {
      row.push_back(summary[key].is_null() ? "-" : show(summary[key]));
    };
    const auto count = [](double value) { return format_count(std::llround(value)); };
    const auto decimal = [](double value) { return fmt::format("{:.4f}", value); };
    add("step", count);
    add("tokens", count);
    add("loss", decimal);
    add("val_loss", decimal);
    if (summary["val_loss"].is_null() && !summary["val_reward"].is_null())
      row.back() = "reward " + decimal(summary["val_reward"]);
    add("median_tokens_per_second", count);
    add("peak_memory_bytes", [](double bytes) { return fmt::format("{:.2f} GB", bytes / 1e9); });
    add("skipped_steps", count);
    add("restarts", count);
    add("training_share", [](double share) { return fmt::format("{:.0f}%", 100 * share); });
  }
  return table({"Run", "Steps", "Tokens", "Last loss", "Validation", "Tokens/s", "Memory", "Skipped",
                "Restarts", "Time training"},
               rows, "figures");
}

// Runs whose steps differ in size cannot be compared by step. Empty if they are within a twentieth.
std::vector<Curve> loss_by_tokens(const std::vector<History>& runs) {
  std::vector<Curve> curves;
  std::vector<double> step_sizes;
  for (size_t index = 0; index < runs.size(); ++index) {
    const Series& tokens = runs[index].of("tokens");
    Series points;
    for (const Point& loss : runs[index].of("loss")) {
      const auto count = std::ranges::lower_bound(tokens, loss.step, {}, &Point::step);
      if (count != tokens.end()) points.push_back({count->value, loss.value});
    }
    if (points.empty()) continue;
    step_sizes.push_back(tokens.back().value / std::max(1.0, tokens.back().step));
    curves.emplace_back(runs[index].name, index, points);
  }
  if (curves.empty() || std::ranges::max(step_sizes) <= 1.05 * std::ranges::min(step_sizes)) return {};
  return curves;
}

std::string legend(const std::vector<History>& runs) {
  std::string html;
  for (size_t index = 0; index < runs.size(); ++index)
    html += fmt::format("<span>{}</span> ", coloured_name(runs, index));
  return fmt::format("<p class=\"legend\">{}</p>\n", html);
}

std::string charts(const std::vector<History>& runs) {
  std::string html;
  const auto add = [&](const Chart& chart, const std::vector<Curve>& curves) {
    if (curves.empty()) return;
    std::string drawn = draw_chart(chart, curves);
    // The page has no script, so a loss is drawn on both scales, and a check box hides one.
    if (Chart on_log_scale = chart; !chart.from_zero) {
      on_log_scale.logarithmic = true;
      drawn = fmt::format(R"(<div class="linear">{}</div><div class="log">{}</div>)", drawn,
                          draw_chart(on_log_scale, curves));
    }
    html += fmt::format("<section><h2>{}</h2>{}</section>\n", chart.title, drawn);
  };
  for (const auto& [field, chart] : kCharts) {
    std::vector<Curve> curves;
    for (size_t index = 0; index < runs.size(); ++index) {
      const History& run = runs[index];
      const Series& baseline = run.of(fmt::format("base_{}", field));
      if (run.of(field).empty() && baseline.empty()) continue;
      Curve& curve = curves.emplace_back(run.name, index, run.of(field));
      if (!baseline.empty()) curve.points.insert(curve.points.begin(), {0, baseline.front().value});
      if (run.outcome && run.outcome->figures.contains(field)) {
        const auto exported =
            std::ranges::find(curve.points, static_cast<double>(run.outcome->step), &Point::step);
        if (exported != curve.points.end()) curve.ringed = *exported;
      }
      for (size_t attempt = 1; attempt < run.record.attempts.size(); ++attempt)
        curve.marked_steps.push_back(static_cast<double>(run.record.attempts[attempt].first_step));
    }
    add(chart, curves);
    if (std::string_view(field) == "loss") add(kLossByTokens, loss_by_tokens(runs));
  }
  return fmt::format(
      "<div>{}<p></p><input type=\"checkbox\" id=\"log\"> <label for=\"log\">Losses on a log scale</label>"
      "<div class=\"charts\">\n{}</div></div>\n<p class=\"note\">A bold line over a faint one is its "
      "running mean. A dashed line marks the step from which a restart went on. Validation at step 0 is the "
      "untuned model's, and a ring marks the exported step.</p>\n",
      runs.size() == 1 ? "" : legend(runs), html);
}

std::string gains(const std::vector<History>& runs) {
  std::vector<Row> rows;
  for (size_t index = 0; index < runs.size(); ++index) {
    const std::optional<Outcome>& outcome = runs[index].outcome;
    if (!outcome || !has_held_out_figures(outcome->figures)) continue;
    Row& row = rows.emplace_back(
        Row{coloured_name(runs, index), fmt::format("{} of {}", outcome->step, outcome->last_step)});
    for (const char* field : {"val_loss", "val_reward"}) {
      for (const Json* figures : {&outcome->baseline, &outcome->figures})
        row.push_back(figures->contains(field) && figures->at(field).is_number()
                          ? fmt::format("{:.4f}", figures->at(field).get<double>())
                          : "-");
    }
  }
  if (rows.empty()) return "";
  return "<h2>On held-out data</h2>\n" +
         table({"Run", "Exported step", "Untuned loss", "Exported loss", "Untuned reward", "Exported reward"},
               rows, "figures");
}

std::string sample_answers(const std::vector<History>& runs) {
  const auto text_of = [](const Json& figures, size_t sample, const char* field) {
    const Json::json_pointer place(fmt::format("/samples/{}/{}", sample, field));
    return figures.contains(place) && figures[place].is_string()
               ? escape_html(figures[place].get<std::string>())
               : "";
  };
  std::string html;
  for (size_t index = 0; index < runs.size(); ++index) {
    const std::optional<Outcome>& outcome = runs[index].outcome;
    if (!outcome || !outcome->figures.contains("samples")) continue;
    std::vector<Row> rows(outcome->figures["samples"].size());
    for (size_t sample = 0; sample < rows.size(); ++sample) {
      rows[sample] = {
          text_of(outcome->figures, sample, "prompt"), text_of(outcome->baseline, sample, "answer"),
          text_of(outcome->figures, sample, "answer"), text_of(outcome->figures, sample, "reference")};
    }
    html += fmt::format("<h2>Sample answers{}</h2>\n{}",
                        runs.size() == 1 ? "" : " of " + coloured_name(runs, index),
                        table({"Held-out prompt", "Untuned", "Exported", "In the data"}, rows, "samples"));
  }
  return html;
}

std::string restarts(const std::vector<History>& runs) {
  std::vector<Row> rows;
  for (size_t index = 0; index < runs.size(); ++index) {
    const std::vector<Attempt>& attempts = runs[index].record.attempts;
    for (size_t next = 1; next < attempts.size(); ++next) {
      const Attempt& ended = attempts[next - 1];
      rows.push_back({coloured_name(runs, index), format_count(ended.last_step),
                      format_count(attempts[next].first_step),
                      escape_html(ended.outcome == "finished" ? "it had finished, and was continued"
                                  : ended.cause.empty()       ? ended.outcome
                                                              : ended.cause)});
    }
  }
  if (rows.empty()) return "<p>None.</p>\n";
  return table({"Run", "Ended at step", "Went on from", "Cause"}, rows, "restarts");
}

std::string differences(const std::vector<History>& runs) {
  Row titles = {"Key"};
  for (size_t index = 0; index < runs.size(); ++index) titles.push_back(coloured_name(runs, index));
  const Json different = recipe_differences(runs);
  std::vector<Row> rows;
  for (const auto& [key, values] : different.items()) {
    Row& row = rows.emplace_back(Row{escape_html(key)});
    for (const Json& value : values)
      row.push_back(value.is_null()
                        ? "<em>unset</em>"
                        : escape_html(value.is_string() ? value.get<std::string>() : json_text(value)));
  }
  return rows.empty() ? "<p>None.</p>\n" : table(titles, rows);
}

void flatten(const Json& value, const std::string& key, std::map<std::string, Json>& flat) {
  if (!value.is_object()) {
    flat[key.starts_with("recipes.") ? key.substr(key.find('.') + 1) : key] = value;
    return;
  }
  for (const auto& [name, inner] : value.items())
    flatten(inner, key.empty() ? name : fmt::format("{}.{}", key, name), flat);
}

}  // namespace

std::string report_page(const std::vector<History>& runs) {
  const std::string title =
      runs.size() == 1 ? escape_html(runs[0].name) : fmt::format("{} runs compared", runs.size());
  return fmt::format(
      "{0}{1}<title>{2}</title></head><body>\n<h1>{2}</h1>\n{3}{4}<h2>Restarts</h2>\n{5}{6}</body></html>\n",
      kHead, kStyle, title, summary_table(runs) + gains(runs), charts(runs) + sample_answers(runs),
      restarts(runs),
      runs.size() == 1 ? "" : "<h2>Differences between the recipes</h2>\n" + differences(runs));
}

bool is_report_page(const fs::path& path) {
  return fs::is_regular_file(path) && MappedFile(path).bytes().starts_with(kHead);
}

Json recipe_differences(const std::vector<History>& runs) {
  std::map<std::string, std::vector<Json>> values;
  for (size_t index = 0; index < runs.size(); ++index) {
    const std::string path = runs[index].folder / kRecipeFile;
    if (!fs::exists(path)) continue;  // An engine that another launcher started leaves none.
    std::map<std::string, Json> flat;
    flatten(parse_yaml(decode_text(read_file(path, kLargestRecipeBytes), path), path).to_json(), "", flat);
    for (const auto& [key, value] : flat) values.try_emplace(key, runs.size()).first->second[index] = value;
  }
  values.erase("run.name");  // It heads each column.
  Json different = Json::object();
  for (const auto& [key, by_run] : values) {
    if (std::ranges::count(by_run, by_run.front()) < std::ssize(by_run)) different[key] = by_run;
  }
  return different;
}

Json run_summary(const History& run) {
  const auto last = [&](const char* field) {
    return run.of(field).empty() ? Json() : Json(run.of(field).back().value);
  };
  const auto ranked = [&](const char* field, double share) {
    Series points = run.of(field);
    if (points.empty()) return Json();
    const auto nth = points.begin() + static_cast<int64_t>(share * static_cast<double>(points.size() - 1));
    std::ranges::nth_element(points, nth, {}, &Point::value);
    return Json(std::llround(nth->value));
  };
  const Series& rates = run.of("lr");
  return {{"name", run.name},
          {"run_dir", fs::absolute(run.folder).string()},
          {"step", rates.empty() ? 0 : std::llround(rates.back().step)},
          {"tokens", ranked("tokens", 1)},
          {"loss", last("loss")},
          {"val_loss", last("val_loss")},
          {"val_reward", last("val_reward")},
          {"outcome", Json(run.outcome)},
          {"median_tokens_per_second", ranked("tokens_per_second", 0.5)},
          {"peak_memory_bytes", ranked("peak_memory_bytes", 1)},
          {"skipped_steps", run.skipped_steps.size()},
          {"restarts", run.record.restarts},
          {"training_share", run.record.attempts.empty() ? Json() : Json(run.record.training_share())}};
}

}  // namespace braise
