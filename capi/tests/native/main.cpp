// Runs every test of farput.h, or the one that is named.
#include "rig.hpp"

int main(int argc, char** argv) {
    int passed = 0;
    for (const Case* test = Case::first; test != nullptr; test = test->next) {
        if (argc < 2 || std::strcmp(argv[1], test->name) == 0) {
            test->body();
            ++passed;
        }
    }
    std::printf("farput.h: %d passed\n", passed);
    return passed > 0 ? 0 : 1;
}
