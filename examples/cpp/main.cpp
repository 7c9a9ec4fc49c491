// Two models in one program, with one workspace between them.
//
//     two_models WORD DEMAND...
//
// prints the word's phonemes, and the forecast that follows each hour's power demand.
#include <algorithm>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "phonemes.h"
#include "power.h"

using Workspace = std::vector<unsigned char>;

static const std::string letters = "'abcdefghijklmnopqrstuvwxyz";
static const char *const sounds[] = {
    "<start>", "<end>", "AA", "AE", "AH", "AO", "AW", "AY", "EH", "ER", "EY", "IH", "IY", "OW",
    "OY",      "UH",    "UW", "B",  "CH", "D",  "DH", "F",  "G",  "HH", "JH", "K",  "L",  "M",
    "N",       "NG",    "P",  "R",  "S",  "SH", "T",  "TH", "V",  "W",  "Y",  "Z",  "ZH"};

// One call runs the encoder and the whole beam search.
static void pronounce(const std::string &word, Workspace &workspace) {
    std::vector<int64_t> indices;
    for (char letter : word) {
        if (letters.find(letter) == std::string::npos) throw std::runtime_error("a word takes a to z and ' alone");
        indices.push_back(letters.find(letter));
    }
    int64_t tokens[PHONEMES_OUT_TOKENS_COUNT], length;
    const phonemes_status status =
        phonemes_run(workspace.data(), workspace.size(), indices.size(), indices.data(), tokens, &length);
    if (status != PHONEMES_OK) throw std::runtime_error(phonemes_status_text(status));

    std::cout << word << ":";
    for (int64_t i = 0; i < length; i++) std::cout << " " << sounds[tokens[i]];
    std::cout << "\n";
}

// A stream takes chunks of any length. These are of one hour.
static void forecast(const std::vector<std::string> &hours, Workspace &workspace) {
    power_state state;
    power_reset(&state);
    for (const std::string &hour : hours) {
        float demand = std::stof(hour), next;
        const power_status status = power_step(&state, workspace.data(), workspace.size(), 1, &demand, &next);
        if (status != POWER_OK) throw std::runtime_error(power_status_text(status));
        std::cout << demand << " -> " << next << "\n";
    }
}

int main(int count, char **arguments) try {
    if (count < 2) throw std::runtime_error("usage: two_models WORD DEMAND...");
    Workspace workspace(std::max<size_t>(PHONEMES_WORKSPACE_SIZE, power_workspace_size(1)));
    pronounce(arguments[1], workspace);
    forecast({arguments + 2, arguments + count}, workspace);
} catch (const std::exception &error) {
    std::cerr << error.what() << "\n";
    return 1;
}
