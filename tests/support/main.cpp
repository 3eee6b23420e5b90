#include "support/machine.hpp"

int main(int argc, char** argv) { return kloss::test::run_tests(argc, argv); }
